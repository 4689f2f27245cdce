"""Reading and writing small text files."""

import os
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from shardwise.errors import InputError
from shardwise.spec.quantities import format_bytes


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Writes a text file by a rename, so that `path` is either complete or as it was."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".shardwise-{uuid4().hex}.partial"
    try:
        if Path(path).exists() and not Path(path).is_file():
            # A rename would replace a pipe or a device, such as /dev/stdout.
            Path(path).write_text(text, encoding="utf-8")
            return
        with partial.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Name a file in a folder that exists and can be written."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def read_small_text(path: str | os.PathLike[str], what: str, max_bytes: int) -> str:
    """The text of a file that should hold `what`, without any byte-order mark or Windows line ends."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    if len(content) > max_bytes:
        raise InputError(f"{path} is over {format_bytes(max_bytes)}, the limit for a {what}. Check the path.")
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        return content.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text, so it is not a {what}. Check the path.") from error
