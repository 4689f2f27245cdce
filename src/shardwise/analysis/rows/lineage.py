"""`Lineage`: which tensors in a backward come from the gradient that it was given."""

from typing import Any

from torch import Tensor

from shardwise._torch_compat import DispatchMode, storage_key
from shardwise.data.tree import tensors_in

_BLANKS = ("zeros", "empty", "new_zeros", "new_empty")
_SUMS = frozenset({"add", "sub", "rsub", "addcmul", "addcdiv", "addmm", "baddbmm", "lerp"})


class Lineage(DispatchMode):
    """It shows a term that is added to the gradient, even while its coefficient is zero."""

    def __init__(self, gradients: list[Tensor]) -> None:
        super().__init__()
        self.has_offset = False
        self._derived = {storage_key(each): each for each in gradients}
        """They are held, so that no other tensor gets their keys."""

    def is_derived(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._derived

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = func.overloadpacket.__name__.removesuffix("_"), tensors_in((args, kwargs))
        derived = [self.is_derived(each) for each in given]
        if name in _SUMS and any(derived):
            self.has_offset |= len(given) == 1 or derived[0] != any(derived[1:])
        result = func(*args, **(kwargs or {}))
        is_made_anew = name.endswith("_like") or name.startswith("new_")
        if name.startswith(_BLANKS) or (any(derived) and not is_made_anew):
            self._derived |= {storage_key(each): each for each in tensors_in([result])}
        return result
