"""Finds what the GPU report needs on this Python, and installs the rest from wheels into a scratch folder."""

import os
import platform
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from importlib import invalidate_caches, metadata, util
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_MACHINES_OWN = ("torch", "transformers")
_PIP_SECONDS = 120
_UNUSED = ("typer",)
"""Only the command line imports it."""


class CannotStartError(Exception):
    """The report cannot run here. The message says what to do."""


def provide_dependencies(wheels: Path, target: Path) -> None:
    """Afterwards this process and its children import this checkout, and all that it needs."""
    if absent := [name for name in _MACHINES_OWN if util.find_spec(name) is None]:
        raise CannotStartError(
            f"{sys.executable} has no {' and no '.join(absent)}. Name a Python that has torch and "
            "transformers: make gpu-report PYTHON=/path/to/python."
        )
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    missing = unmet([each for each in required if not each.startswith(_UNUSED)])
    if old := [each for each in missing if each.startswith(_MACHINES_OWN)]:
        raise CannotStartError(
            f"shardwise needs {old[0]}, but {sys.executable} has torch {metadata.version('torch')}. "
            "Name another Python: make gpu-report PYTHON=/path/to/python."
        )
    if missing:
        install(missing, wheels, target)
    paths = [str(target), str(ROOT / "src"), str(ROOT / "benchmarks")]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    invalidate_caches()


def unmet(requirements: Sequence[str]) -> list[str]:
    from packaging.requirements import Requirement  # transformers brings it.
    from packaging.version import Version

    def is_met(requirement: Requirement) -> bool:
        try:
            # A vendor's torch 2.11 may call itself 2.11.0a0, which sorts before 2.11.
            return Version(metadata.version(requirement.name)).base_version in requirement.specifier
        except metadata.PackageNotFoundError:
            return False

    return [each for each in requirements if not is_met(Requirement(each))]


def install(requirements: Sequence[str], wheels: Path, target: Path) -> None:
    problem = f"there is no folder {wheels}"
    if wheels.is_dir():
        command = [sys.executable, "-m", "pip", "--isolated", "install", "--disable-pip-version-check"]
        command += ["--no-index", f"--find-links={wheels}", f"--target={target}", *requirements]
        try:
            pip = subprocess.run(command, capture_output=True, text=True, timeout=_PIP_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise CannotStartError(f"pip took over {_PIP_SECONDS} s to install from {wheels}.") from error
        if pip.returncode == 0:
            return
        problem = f"pip could not install that from {wheels}:\n{pip.stderr.strip()}"
    platforms = " ".join(
        f"--platform {tag}_{platform.machine()}" for tag in ("manylinux2014", "manylinux_2_28")
    )
    raise CannotStartError(
        f"{sys.executable} lacks {', '.join(requirements)}, and {problem}\n"
        f"On a machine with a network, run this, and copy the folder to {wheels}:\n"
        f"  pip download --dest wheels --only-binary :all: --python-version {platform.python_version()} "
        f"{platforms} {' '.join(map(repr, requirements))}"
    )
