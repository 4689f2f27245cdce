"""Which of a script's calls the layout is planned for."""

import torch
from torch import nn

from shardwise.data.tree import tensors_in
from shardwise.model.entry import Arguments, Entry
from shardwise.profiling.capacity import free_bytes

_MUCH = 4
_MOVED_SHARE = 0.8
"""`to(device)` moves a model that takes up to this share of the free memory."""


class FirstCall:
    """Not an embedding's that comes before the model's own, nor a check of shapes on a single row."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._seen: set[Entry] = set()
        self._planned: tuple[int, int] = (0, 0)

    def should_wait(self, entry: Entry) -> bool:
        """The lesser part of the model is planned for only when it comes again, and nothing larger has."""
        numel, is_new = self._numel(entry), entry not in self._seen
        self._seen.add(entry)
        if 2 * numel > self._numel(Entry()):
            return False
        return is_new or numel < max(map(self._numel, self._seen))

    def note_planned(self, entry: Entry, arguments: Arguments) -> None:
        self._planned = self._numel(entry), _rows(arguments)

    def is_dwarfed_by(self, entry: Entry, arguments: Arguments) -> bool:
        numel, rows = self._planned
        return _rows(arguments) >= _MUCH * rows and self._numel(entry) >= numel

    def _numel(self, entry: Entry) -> int:
        return sum(each.numel() for each in self._model.get_submodule(entry.path).parameters())


def can_move(model: nn.Module, device: torch.device) -> bool:
    """Whether all of a model may go to the device before it has a plan."""
    parameters = list(model.parameters())
    sized = (each for each in parameters if not nn.parameter.is_lazy(each))
    is_large = device.type == "cuda" and sum(
        x.nbytes for x in sized if not x.is_cuda
    ) > _MOVED_SHARE * free_bytes(device, 1)
    return not (is_large or any(each.is_meta for each in parameters))


def _rows(arguments: Arguments) -> int:
    return next((len(each) for each in tensors_in(arguments) if each.ndim), 0)
