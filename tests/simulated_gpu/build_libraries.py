"""Builds the simulator's two C++ libraries for this Python's torch, and prints their folders as a path."""

import fcntl
import hashlib
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
PYTHON_HEADERS = Path(sysconfig.get_path("include"))
FLAGS = {
    "device": ["-O1", "-lc10", "-ltorch_cpu", "-Wl,--no-undefined"],
    "backend": ["-O0", "-DUSE_DISTRIBUTED", f"-I{PYTHON_HEADERS}", "-lc10", "-ltorch_cpu", "-ltorch_python"],
}


def refuse(reason):
    sys.exit(f"Simulated GPUs cannot be had: {reason}")


def find_torch():
    """torch's folder and version, without the seconds that importing it takes."""
    spec = find_spec("torch")
    if spec is None:
        refuse(f"{sys.executable} has no torch. Install its CPU build.")
    folder = Path(spec.origin).resolve().parent  # Checkouts that link to one environment share a build.
    about = runpy.run_path(str(folder / "version.py"))
    if about.get("cuda") or about.get("hip"):
        refuse(
            f"torch {about['__version__']} is a GPU build, whose own `cuda` device cannot be replaced. "
            "Install torch's CPU build, or use a machine with a GPU."
        )
    return folder, about["__version__"]


def build(name, torch_folder, torch_version):
    """The folder of the library, which is compiled unless the cache has it."""
    sources = [path.read_text() for path in sorted((HERE / name).iterdir())]
    inputs = repr((sources, FLAGS[name], str(torch_folder), torch_version, sys.version))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwise-simulated-gpu"
    folder = cache / f"{name}-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}"
    library = folder / f"_simgpu_{name}.so"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A second run waits here, and then finds the library.
        if not library.exists():
            compile_library(name, library, torch_folder, torch_version)
    return folder


def compile_library(name, library, torch_folder, torch_version):
    if shutil.which("g++") is None:
        refuse("there is no g++ to build them with. Install it, as with `apt-get install g++`.")
    if not (PYTHON_HEADERS / "Python.h").exists():
        refuse(f"{PYTHON_HEADERS} has no Python.h. Install it, as with `apt-get install python3-dev`.")
    sys.stderr.write(f"Building the simulated GPUs' {name} library, which takes about a minute.\n")
    unfinished, log = library.with_suffix(".unfinished"), library.with_suffix(".log")
    command = ["g++", "-std=c++20", "-shared", "-fPIC", HERE / name / f"{name}.cpp", "-o", unfinished]
    command += [f"-isystem{torch_folder}/include", f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib"]
    compiler = subprocess.run(command + FLAGS[name], capture_output=True, text=True)
    if compiler.returncode:
        log.write_text(compiler.stderr)
        first_error = next((line for line in compiler.stderr.splitlines() if "error" in line), "")
        refuse(
            f"they do not compile against torch {torch_version}. Use the version that the Makefile names.\n"
            f"{first_error}\nAll that g++ said is in {log}."
        )
    unfinished.rename(library)


def main():
    if sys.platform != "linux":
        refuse(f"they need Linux, and this is {sys.platform}.")
    torch = find_torch()
    with ThreadPoolExecutor() as threads:
        print(*threads.map(lambda name: build(name, *torch), FLAGS), sep=os.pathsep)


if __name__ == "__main__":
    main()
