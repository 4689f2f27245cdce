"""`FileGuard`: while a command runs a script's own loop, the script writes to a scratch folder instead."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors
import torch

from shardwise._torch_compat import FILE_WRITER
from shardwise.model.patching import override

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CACHE_VARIABLE = re.compile(r"CACHE|^(HF|TORCH|TRITON)_HOME$")
_NO_USER_FILES = ("/dev", "/proc", "/sys", "~/.cache", "~/.triton")
_IMPORT_MACHINERY = ("posix", "_io")
_OWN_TEMPORARY = re.compile(r"shardwise-\w{8}|torchinductor_.*")


class FileGuard:
    """Once installed, it gives each path that is written a copy under `scratch`, which is then read too.

    It covers Python's file functions, `torch.save` and safetensors. Devices, caches and temporary files that
    are newer than the guard are left alone, since compilers and other processes must find them.
    """

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._temporary = scratch, tempfile.gettempdir() + os.sep
        self._older = {each.name for each in Path(self._temporary).iterdir()}
        self._exempt: tuple[str, ...] = ()

    def install(self, undo: ExitStack) -> None:
        """Replaces the functions in every module, since the script may have imported them by name."""
        caches = (value for name, value in os.environ.items() if _CACHE_VARIABLE.search(name))
        folders = (Path(os.path.expanduser(x)) for x in (*_NO_USER_FILES, *caches))  # noqa: PTH111 (never raises)
        exempt = (x for x in folders if x.is_absolute() and not Path.cwd().is_relative_to(x))
        self._exempt = tuple(f"{each}{os.sep}" for each in (self._scratch, *exempt))
        replacements = {
            id(function): update_wrapper(partial(replacement, function), function)
            for functions, replacement in self._replacements()
            for function in functions
        }
        for name, module in list(sys.modules.items()):
            if isinstance(module, ModuleType) and name not in _IMPORT_MACHINERY:
                for key, value in list(vars(module).items()):
                    if id(value) in replacements:
                        override(undo, module, key, replacements[id(value)])

    def _replacements(self) -> list[tuple[tuple[Any, ...], Callable[..., Any]]]:
        """Functions, with what takes each of them and its arguments."""
        reading, writing = partial(self._with_path, self._to_read), partial(self._with_path, self._to_write)
        editing = partial(self._with_path, partial(self._to_write, keeps_contents=True))
        return [
            ((open,), self._open),
            ((os.open,), self._open_descriptor),
            ((os.stat, os.listdir, os.scandir), partial(reading, 0, "path")),
            ((os.truncate, os.chmod, os.utime), partial(editing, 0, "path")),
            ((os.mkdir,), partial(self._with_path, self._to_make, 0, "path")),
            ((os.symlink,), partial(writing, 1, "dst")),
            ((os.rename, os.replace), self._rename),
            ((os.remove, os.unlink, os.rmdir, shutil.rmtree), self._remove),
            ((torch.save,), partial(writing, 1, "f")),
            ((FILE_WRITER,), partial(writing, 0, "name")),  # For a `torch.save` that a callback holds.
            ((safetensors.safe_open,), partial(reading, 0, "filename")),
            ((safetensors.serialize_file,), partial(writing, 1, "filename")),
        ]

    def _copy_of(self, path: Any) -> Path | None:
        """None for a path that is not guarded, and for a descriptor or an open file."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = os.path.abspath(os.fsdecode(path)) + os.sep  # noqa: PTH100 (resolve would call os.stat)
        if whole.startswith(self._exempt):
            return None
        if whole.startswith(self._temporary):
            top = whole.removeprefix(self._temporary).partition(os.sep)[0]
            if top not in self._older or _OWN_TEMPORARY.fullmatch(top):
                return None
        return self._scratch / whole.lstrip(os.sep)

    def _to_read(self, path: Any) -> Any:
        copy = self._copy_of(path)
        is_copied = copy and copy.exists() and not (copy.is_dir() and _exists(path))
        return str(copy) if is_copied else path

    def _to_write(self, path: Any, *, keeps_contents: bool = False) -> Any:
        if (copy := self._copy_of(path)) is None:
            return path
        copy.parent.mkdir(parents=True, exist_ok=True)
        if keeps_contents and not copy.exists():
            if os.path.isdir(path):  # noqa: PTH112 (it may be bytes)
                copy.mkdir(exist_ok=True)
            elif _exists(path):
                shutil.copyfile(path, copy)
        return str(copy)

    def _to_make(self, path: Any) -> Any:
        return path if _exists(path) else self._to_write(path)

    def _with_path(
        self, divert: Callable[[Any], Any], place: int, name: str, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls a function whose argument `name`, at `place`, is a path."""
        if kwargs.get("dir_fd") is not None:
            return function(*args, **kwargs)
        if len(args) > place:
            args = (*args[:place], divert(args[place]), *args[place + 1 :])
        elif name in kwargs:
            kwargs[name] = divert(kwargs[name])
        return function(*args, **kwargs)

    def _open(self, function: Any, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") is None:  # An opener calls `os.open`.
            is_read = set(mode) <= set("rbt")
            file = self._to_read(file) if is_read else self._to_write(file, keeps_contents="w" not in mode)
        return function(file, mode, *args, **kwargs)

    def _open_descriptor(self, function: Any, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        writing = partial(self._to_write, keeps_contents=not flags & os.O_TRUNC)
        divert = writing if flags & _WRITE_FLAGS else self._to_read
        return self._with_path(divert, 0, "path", function, path, flags, *args, **kwargs)

    def _rename(self, function: Any, /, src: Any, dst: Any, **kwargs: Any) -> Any:
        return function(self._to_write(src, keeps_contents=True), self._to_write(dst), **kwargs)

    def _remove(self, function: Any, /, path: Any, *args: Any, **kwargs: Any) -> None:
        copy = self._copy_of(path) if kwargs.get("dir_fd") is None else None
        if copy is None or os.path.lexists(copy):
            function(copy or path, *args, **kwargs)


def _exists(path: Any) -> bool:
    """Among the user's own files. `lexists` goes by `os.lstat`, which is not replaced."""
    return os.path.lexists(path)
