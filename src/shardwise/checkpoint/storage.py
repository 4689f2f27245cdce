"""Storage for torch.distributed.checkpoint with a checksum for each chunk, and no pickle."""

import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem, SavePlan, SavePlanner
from torch.futures import Future

from shardwise.checkpoint import staging
from shardwise.checkpoint.manifest import Chunk, Entry, Manifest, damaged, rank_file, read_manifest
from shardwise.checkpoint.raw import DTYPE_NAMES, DTYPES, bytes_of
from shardwise.errors import CheckpointError
from shardwise.spec.shard import Box


def write_chunks(data_folder: Path, rank: int, plan: SavePlan, planner: SavePlanner) -> dict[str, Entry]:
    """Writes this rank's file. One chunk at a time leaves the device."""
    entries: dict[str, Entry] = {}
    with rank_file(data_folder, rank).open("xb") as file:
        for item in plan.items:
            tensor, box = planner.resolve_data(item), item.tensor_data
            assert isinstance(tensor, Tensor)
            assert box is not None
            content = bytes_of(tensor)
            chunk = Chunk([*box.chunk.offsets], [*box.chunk.sizes], rank, file.tell(), zlib.crc32(content))
            entry = entries.setdefault(item.index.fqn, Entry(DTYPE_NAMES[tensor.dtype], [*box.size], []))
            entry.chunks.append(chunk)
            file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return entries


def check_files(folder: Path, manifest: Manifest) -> None:
    for rank, expected_bytes in manifest.file_bytes().items():
        path = rank_file(folder / manifest.data_folder, rank)
        if not path.is_file():
            raise CheckpointError(
                f"{path} is missing. A checkpoint needs every rank's file, in a folder that all hosts share."
            )
        if path.stat().st_size != expected_bytes:
            raise damaged(path, f"it has {path.stat().st_size} bytes, not {expected_bytes}")


class CheckpointReader(FileSystemReader):
    """Reads a checkpoint, for a trainer or as the `storage_reader` of `torch.distributed.checkpoint.load`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = staging.resolved(path)
        super().__init__(self.folder)
        self.manifest = read_manifest(self.folder)
        check_files(self.folder, self.manifest)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        tensors = {key: _described(entry) for key, entry in self.manifest.tensors.items()}
        return Metadata(dict(tensors), storage_data={})

    def verify(self, plan: LoadPlan) -> None:
        """Raises if `read_data` would, but changes nothing."""
        for _ in self._chunks(plan):
            pass

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for chunk, items in self._chunks(plan):
            for item in items:
                target = planner.resolve_tensor(item).detach()
                target.copy_(chunk[Box(item.storage_offsets, item.lengths).slices])
                planner.commit_tensor(item, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def whole(self, key: str) -> Tensor:
        entry = self.manifest.tensors[key]
        tensor = torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device="cpu")
        for chunk in entry.chunks:
            tensor[Box(tuple(chunk.offsets), tuple(chunk.sizes)).slices] = self._read(key, chunk)
        return tensor

    def _chunks(self, plan: LoadPlan) -> Iterator[tuple[Tensor, list[ReadItem]]]:
        wanted: dict[tuple[str, Any], list[ReadItem]] = defaultdict(list)
        for item in plan.items:
            wanted[item.storage_index.fqn, item.storage_index.index].append(item)
        for (key, index), items in wanted.items():
            yield self._read(key, self.manifest.tensors[key].chunks[index]), items

    def _read(self, key: str, chunk: Chunk) -> Tensor:
        tensor = torch.empty(chunk.sizes, dtype=DTYPES[self.manifest.tensors[key].dtype], device="cpu")
        content = bytes_of(tensor)
        path = rank_file(self.folder / self.manifest.data_folder, chunk.rank)
        try:
            with path.open("rb") as file:
                file.seek(chunk.start_byte)
                read_bytes = file.readinto(content)
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the disk.") from error
        if read_bytes != len(content) or zlib.crc32(content) != chunk.crc32:
            raise damaged(path, f"the checksum of {key} does not match")
        return tensor


def _described(entry: Entry) -> TensorStorageMetadata:
    chunks = [ChunkStorageMetadata(torch.Size(each.offsets), torch.Size(each.sizes)) for each in entry.chunks]
    return TensorStorageMetadata(TensorProperties(DTYPES[entry.dtype]), torch.Size(entry.shape), chunks)
