"""`Trial`: a run of the user's code that leaves no trace in parameters, buffers or modules' attributes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from shardwise.model.snapshot import Snapshot
from shardwise.model.writes import Target, Writes


class Trial:
    """What the code has changed so far. `undone` makes one."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.attributes = Snapshot(roots, with_hooks=True)
        self.writes = Writes(parameter for root in roots for parameter in root.parameters())
        self.outsiders: list[tuple[nn.Module, Snapshot]] = []
        """Modules of no root, such as a criterion, as they were before their first call."""
        self._known = {module for root in roots for module in root.modules()}

    def note_call(self, module: nn.Module, _: Any) -> None:
        if module not in self._known:
            self._known.update(module.modules())
            self.outsiders.append((module, Snapshot([module], with_hooks=True)))

    def restore(self) -> None:
        self.writes.restore()
        for _, snapshot in reversed(self.outsiders):
            snapshot.restore()
        self.attributes.restore()


@contextmanager
def undone(roots: Sequence[nn.Module], *, expected: Iterable[Target] | None = None) -> Iterator[Trial]:
    """Puts back the attributes of `roots` and of any module that is called, and any tensor that is written.

    Given what is `expected` to change, it keeps that beforehand and watches no operator.
    """
    trial = Trial(roots)
    with ExitStack() as stack:
        stack.callback(trial.restore)
        stack.enter_context(register_module_forward_pre_hook(trial.note_call))
        if expected is None:
            stack.enter_context(trial.writes.watching())
        for target in expected or ():
            trial.writes.keep(target)
        yield trial
