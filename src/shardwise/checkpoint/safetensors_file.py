"""Reading parts of safetensors files, and writing one a tensor at a time.

The safetensors package maps a whole file, which a memory limit charges for, and writes only what is all
in memory at once.
"""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from shardwise.checkpoint.raw import BLOCK_BYTES, DTYPE_NAMES, DTYPES, bytes_of
from shardwise.errors import CheckpointError
from shardwise.spec.shard import Box

_LENGTH_BYTES = 8
_ALIGNMENT_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000
_ENTRY_BYTES = 200
"""Room in the header for one tensor's type, shape and place."""


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    start_byte: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def copy_to(self, target: Tensor, box: Box) -> None:
        """Fills `target` with this box, reading only the rows that it touches."""
        if not self.shape:
            target.copy_(self._read(0, ()))
            return
        row_bytes = prod(self.shape[1:]) * self.dtype.itemsize
        step = max(1, BLOCK_BYTES // max(row_bytes, 1))
        for done in range(0, box.sizes[0], step):
            count = min(step, box.sizes[0] - done)
            rows = self._read((box.offsets[0] + done) * row_bytes, (count, *self.shape[1:]))
            target[done : done + count].copy_(rows[(slice(None), *box.slices[1:])])

    def whole(self) -> Tensor:
        return self._read(0, self.shape)

    def _read(self, skipped_bytes: int, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.empty(shape, dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.start_byte + skipped_bytes)
            if file.readinto(bytes_of(tensor)) != tensor.nbytes:
                raise CheckpointError(f"{self.path} became shorter while it was read. Start again.")
        return tensor


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """What a file holds, from its header alone."""
    try:
        return _parse(path)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is damaged, or not a safetensors file ({error}). Pickled weights can run code and "
            "are not read: convert them with safetensors.torch.save_file."
        ) from error


def _parse(path: Path) -> dict[str, StoredTensor]:
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if header_bytes > min(file_bytes, _MAX_HEADER_BYTES):
            raise ValueError("it has no whole header")
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, stop = (_LENGTH_BYTES + header_bytes + offset for offset in entry["data_offsets"])
        stored = tensors[name] = StoredTensor(path, start, tuple(entry["shape"]), DTYPES[entry["dtype"]])
        if min(*entry["data_offsets"], *stored.shape) < 0:
            raise ValueError(f"{name} has a negative size")
        if stop - start != prod(stored.shape) * stored.dtype.itemsize or stop > file_bytes:
            raise ValueError(f"{name} is cut short")
    return tensors


def write_tensors(
    path: Path, names: Iterable[str], tensors: Iterable[tuple[str, Tensor]], metadata: dict[str, str]
) -> None:
    """Writes each tensor as it comes. The header goes last, into room that was left for `names`."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    room = len(json.dumps(header)) + sum(len(json.dumps(name)) + _ENTRY_BYTES for name in names)
    room += -room % _ALIGNMENT_BYTES
    with path.open("wb") as file:
        data_start = file.seek(_LENGTH_BYTES + room)

        def append(name: str, tensor: Tensor) -> None:
            start = file.tell() - data_start
            place = [start, start + file.write(bytes_of(tensor))]
            header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": place}

        # The format allows no padding, so the few tensors of odd size wait, lest they misalign the rest.
        odd = {}
        for name, tensor in tensors:
            if tensor.nbytes % _ALIGNMENT_BYTES:
                odd[name] = tensor.clone()
            else:
                append(name, tensor)
            del tensor  # Before the next one is made.
        for name in sorted(odd, key=lambda name: -odd[name].itemsize):
            append(name, odd[name])
        text = json.dumps(header, separators=(",", ":")).encode()
        if len(text) > room:
            raise CheckpointError(f"More tensors came for {path} than the model has names.")
        file.seek(0)
        file.write(room.to_bytes(_LENGTH_BYTES, "little") + text.ljust(room))
        file.flush()
        os.fsync(file.fileno())
