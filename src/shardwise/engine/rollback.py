"""`Rollback`: undoing what a forward did to the model's buffers, so that its batch can run again."""

from collections.abc import Sequence

from torch import Tensor, nn

from shardwise._torch_compat import RunningNorm, unobserved
from shardwise.model.buffers import BufferRef, buffer_refs


class Rollback:
    """Running statistics are left as the first run made them."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._roots = nn.ModuleList(roots)
        self._kept: list[tuple[BufferRef, Tensor, Tensor]] | None = None

    def keep(self) -> None:
        """Notes the buffers as they are, unless that was done earlier in this run."""
        if self._kept is None:
            refs = (
                ref for ref in buffer_refs(self._roots).values() if not isinstance(ref.module, RunningNorm)
            )
            with unobserved():
                self._kept = [(ref, ref.tensor, ref.tensor.detach().clone()) for ref in refs]

    def restore(self) -> None:
        for ref, tensor, values in self._kept or ():
            if tensor.shape == values.shape and 0 not in tensor.stride():
                tensor.data.copy_(values)
            else:
                tensor.data = values
            ref.set(tensor)
        self.forget()

    def forget(self) -> None:
        self._kept = None
