"""A batch's rows: counting, slicing and moving them."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.data.tree import children, leaves, map_tensors, rebuild, tensors_in
from shardwise.errors import InputError

_FINGERPRINT_NUMEL = 1 << 14
_PRIME = 2**31 - 1


def count_rows(batch: Any) -> int:
    """The batch size: dimension 0 of its tensors. A tensor with one row is broadcast, and does not count."""
    fields = dict(_row_counts(batch, "batch"))
    if not fields:
        raise InputError(
            f"The batch ({type(batch).__name__}) holds no tensor with rows. A batch is any nesting of "
            "tensors, mappings, tuples, lists and dataclasses, with rows along dimension 0."
        )
    counts = set(fields.values()) - {1} or {1}
    if len(counts) > 1:
        found = ", ".join(f"{path} has {rows}" for path, rows in list(fields.items())[:8])
        raise InputError(
            f"The batch's fields disagree on its row count: {found}. Rows must lie along dimension 0. "
            "Keep other tensors (class weights) outside the batch, or make the batch a dataclass with "
            "its own __len__ and slicing."
        )
    return counts.pop()


def slice_rows(batch: Any, start: int, stop: int) -> Any:
    """These rows of every field that has one entry a row. The other fields are kept whole."""
    return _select(batch, count_rows(batch), lambda field: field[start:stop], slice(start, stop))


def resize_rows(batch: Any, rows: int) -> Any:
    """A copy of the first `rows` rows, repeated if there are too few.

    A batch that slices itself cannot be repeated, so it may come back shorter.
    """
    have = count_rows(batch)
    if rows <= have or any(_slices_itself(node) for node in _nodes(batch)):
        return map_tensors(Tensor.clone, slice_rows(batch, 0, rows))
    order = [row % have for row in range(rows)]

    def repeat(field: Any) -> Any:
        kind: Any = type(field)
        return kind(field[row] for row in order) if isinstance(field, Sequence) else field[order]

    return _select(batch, have, repeat, slice(None))


def to_device(batch: Any, device: torch.device) -> Any:
    # A copy towards the host must be complete before anyone reads it.
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), batch)


def pinned(batch: Any) -> Any:
    """The batch with its CPU tensors in pinned memory, from which a copy to the GPU does not block."""

    def pin(tensor: Tensor) -> Tensor:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        if not (is_plain and tensor.is_cpu) or tensor.is_quantized or tensor.is_pinned():
            return tensor
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    return map_tensors(pin, batch)


def batch_bytes(batch: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(batch))


def fingerprint(batch: Any, *, host_only: bool = False) -> int:
    """A checksum of the shapes and, for speed, of an even sample of each large tensor.

    With `host_only` it waits for no device, and leaves the values that lie there to `device_fingerprint`.
    """
    checksum = 0
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            content = str(leaf.shape).encode()
            if leaf.is_cpu or not host_only:
                content += _sampled_bytes(leaf).cpu().numpy().tobytes()
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            content = leaf.tobytes()
        elif isinstance(leaf, str | int | float):
            content = repr(leaf).encode()
        else:
            continue
        checksum = zlib.crc32(content, checksum)
    return checksum


def device_fingerprint(batch: Any, device: torch.device) -> Tensor | None:
    """A checksum, on `device`, of the values that are not on the host. None if there are none."""
    tensors = [each for each in tensors_in(batch) if each.layout == torch.strided and not each.is_cpu]
    if not tensors:
        return None
    sample = torch.cat([_sampled_bytes(each).to(device) for each in tensors])
    positions = torch.arange(1, len(sample) + 1, device=device)
    # Factors that grew evenly with the position would miss many reorderings.
    factors = (positions * 48271 % _PRIME).square() % _PRIME * positions % _PRIME
    return (factors * sample % _PRIME).sum() % _PRIME


def _sampled_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    sample = flat[:: flat.numel() // _FINGERPRINT_NUMEL | 1]
    return sample.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _slices_itself(node: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(node) and not isinstance(node, Mapping)
    return is_dataclass and hasattr(node, "__len__") and hasattr(node, "__getitem__")


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    for member in (children(node) or {}).values():
        yield from _nodes(member)


def _row_counts(node: Any, path: str) -> Iterator[tuple[str, int]]:
    """The path and row count of each field. A list with one entry a row is not looked into."""
    members = children(node)
    if _slices_itself(node) or (isinstance(node, Tensor | np.ndarray) and node.ndim > 0):
        yield path, len(node)
    elif members is not None:
        found = {key: dict(_row_counts(member, f"{path}[{key!r}]")) for key, member in members.items()}
        plain = {rows for key in members if not _is_list(members[key]) for rows in found[key].values()}
        if not plain:
            _check_lists(members, path)
        for key, member in members.items():
            is_per_row = _is_list(member) and len(member) in plain
            if not is_per_row:
                yield from found[key].items()


def _check_lists(members: dict[Any, Any], path: str) -> None:
    """Refuses a list of tensors beside an equally long list of labels: a slice of them is ambiguous."""
    lists = [member for member in members.values() if _is_list(member) and member]
    if {len(each) for each in lists if tensors_in(each)} & {
        len(each) for each in lists if not tensors_in(each)
    }:
        raise InputError(
            f"{path} holds only lists, so its rows cannot be told from a tensor's first dimension. Make one "
            "of them a tensor with one entry a row, such as the labels."
        )


def _is_list(node: Any) -> bool:
    return type(node) in (list, tuple)


def _select(node: Any, rows: int, pick: Callable[[Any], Any], span: slice, *, nested: bool = False) -> Any:
    if _slices_itself(node):
        return node[span]
    if isinstance(node, Tensor | np.ndarray):
        return pick(node) if node.ndim > 0 and len(node) == rows else node
    members = children(node)
    if members is None:
        return node
    if nested and _is_per_row(node, rows):
        return pick(node)
    picked = {key: _select(member, rows, pick, span, nested=True) for key, member in members.items()}
    return rebuild(node, picked)


def _is_per_row(node: Any, rows: int) -> bool:
    """Whether a list has one entry a row. If its tensors all have `rows` rows, it is a list of fields."""
    if not _is_list(node) or len(node) != rows:
        return False
    tensors = tensors_in(node)
    return not tensors or any(tensor.shape[:1] != (rows,) for tensor in tensors)
