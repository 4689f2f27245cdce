"""What each value of `precision` means."""

from typing import Literal, NamedTuple

Precision = Literal["fp32", "bf16", "fp16", "bf16-master", "bf16-true"]


class PrecisionRules(NamedTuple):
    """The types in which a precision computes and updates."""

    half: Literal["bf16", "fp16"] | None
    """The 16-bit type that it asks for."""
    autocast: bool
    """Forward runs under `torch.autocast`. Otherwise, the parameters themselves take the 16-bit type."""
    fp32_masters: bool
    """The optimizer updates fp32 values, whatever type a parameter has in forward."""

    @property
    def casts_parameters(self) -> bool:
        return self.half is not None and not self.autocast

    @property
    def scales_loss(self) -> bool:
        """Whether the loss is scaled. Small gradients underflow in fp16, while bf16 has fp32's range."""
        return self.half == "fp16"


POLICIES: dict[Precision, PrecisionRules] = {
    "fp32": PrecisionRules(half=None, autocast=False, fp32_masters=False),
    "bf16": PrecisionRules(half="bf16", autocast=True, fp32_masters=True),
    "fp16": PrecisionRules(half="fp16", autocast=True, fp32_masters=True),
    "bf16-master": PrecisionRules(half="bf16", autocast=False, fp32_masters=True),
    "bf16-true": PrecisionRules(half="bf16", autocast=False, fp32_masters=False),
}
PRECISION_CHOICES = f"{', '.join(list(POLICIES)[:-1])} or {list(POLICIES)[-1]}"
