"""Writing a folder so that it holds the old content or the new, whenever the writer is killed.

A new folder is written under a hidden name, and renamed. In an existing checkpoint, new tensors go into a
new subfolder, and replacing the manifest switches to it with one rename. Only rank 0 takes these steps.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from shardwise.checkpoint.manifest import (
    DATA_FOLDER,
    MANIFEST_FILE,
    Manifest,
    check_files,
    read_manifest,
    write_manifest,
)
from shardwise.errors import CheckpointError, InputError
from shardwise.spec.plan import Plan
from shardwise.spec.plan_file import write_plan

PLAN_FILE = "plan.json"
_PARTIAL = ".shardwise-partial"
_UNFINISHED_FILE = re.compile(r"\.shardwise-[0-9a-f]{32}\.partial")


def resolved(path: str | os.PathLike[str]) -> Path:
    """The absolute path with links followed, so that a link to a folder stays a link."""
    return Path(path).expanduser().resolve()


def begin(folder: Path) -> Path:
    """The folder to write into: `folder` if it exists, else a hidden sibling that `finish` renames."""
    if folder.is_dir():
        return folder
    if folder.exists():
        raise CheckpointError(f"{folder} is a file, and a folder is needed. Choose another path.")
    stage = partial_name(folder)
    shutil.rmtree(stage, ignore_errors=True)  # Left by a writer that was killed.
    stage.mkdir(parents=True)
    return stage


def finish(stage: Path, folder: Path) -> None:
    _sync_folder(stage)
    if stage != folder:
        stage.rename(folder)
        _sync_folder(folder.parent)


def abandon(stage: Path, folder: Path) -> None:
    """Removes the hidden folder, if `begin` made one and `finish` did not rename it."""
    if stage != folder:
        shutil.rmtree(stage, ignore_errors=True)


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}{_PARTIAL}")


def _sync_folder(folder: Path) -> None:
    """fsync for a folder, so that its entries last through a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an `OSError` in the block into a `CheckpointError` that names `path`."""
    try:
        yield
    except (OSError, InputError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        raise CheckpointError(
            f"Cannot write {path}: {cause.strerror or cause}. What was there before is still whole. "
            "Free some space, or choose a folder that every rank can write to."
        ) from error


def begin_checkpoint(folder: Path) -> Path:
    """Makes the new subfolder that the ranks write their files into."""
    stage = begin(folder)
    if not any(DATA_FOLDER.fullmatch(entry.name) for entry in stage.iterdir()):
        for name in (MANIFEST_FILE, PLAN_FILE):
            if (stage / name).exists():
                raise CheckpointError(
                    f"{folder} is not a shardwise checkpoint, and saving there would replace its {name}. "
                    "Choose another folder."
                )
    data_folder = stage / f"tensors-{uuid4().hex}"
    data_folder.mkdir()
    _sweep(stage, spared=data_folder.name)  # A killed save's files may be what fills the disk.
    return data_folder


def commit_checkpoint(stage: Path, folder: Path, manifest: Manifest, plan: Plan) -> None:
    """Makes the new tensors the checkpoint's, once all are on the disk."""
    check_files(stage, manifest)
    _sync_folder(stage / manifest.data_folder)
    write_plan(plan, stage / PLAN_FILE)
    _sync_folder(stage)
    write_manifest(manifest, stage)
    finish(stage, folder)


def clean_checkpoint(stage: Path, folder: Path) -> None:
    """After a save, finished or not, removes the tensors that the manifest does not name."""
    abandon(stage, folder)
    with suppress(OSError):
        # Without a manifest, the subfolder stays beside a plan as the sign that the plan is ours.
        if (folder / MANIFEST_FILE).exists() or not (folder / PLAN_FILE).exists():
            _sweep(folder, spared=None)


def _sweep(folder: Path, spared: str | None) -> None:
    """Removes unfinished files, and every tensor subfolder but the manifest's and `spared`."""
    try:
        current = read_manifest(folder).data_folder if (folder / MANIFEST_FILE).exists() else None
    except CheckpointError:
        return  # There is no telling which tensors it needs.
    for entry in folder.iterdir():
        if DATA_FOLDER.fullmatch(entry.name) and entry.name not in (current, spared):
            shutil.rmtree(entry, ignore_errors=True)
        elif _UNFINISHED_FILE.fullmatch(entry.name):
            entry.unlink()
