"""How much faster a layout must look before it is chosen over a simpler one."""

from shardwise.planning.placement import Degrees
from shardwise.spec.profile import Profile

TIE_MARGIN = 0.03
_SPLIT_STATISTICS_MARGIN = 0.05
_KEPT_WEIGHTS_MARGIN = 0.005
_LAST_RESORT = 1e6
_SCHEDULE_MARGINS = {"1f1b": 0.0, "gpipe": 0.005, "interleaved": 0.01}


def handicap(
    profile: Profile, degrees: Degrees, zero: int, microbatches: int, schedule: str, reshard: int
) -> float:
    """The factor on a layout's seconds when layouts are compared.

    BatchNorm sees fewer rows in a replica's share, and fewer still in a microbatch. The first is worth
    a clear gain in speed; the second only makes a model fit.
    """
    dp, fsdp, tp, pp = degrees
    margin = 0.005 * ((dp > 1) + zero + (microbatches > 1)) + 0.015 * ((tp > 1) + (pp > 1))
    margin += 0.025 * (fsdp > 1)
    factor = 1 + min(margin + _SCHEDULE_MARGINS[schedule], TIE_MARGIN)
    factor *= 1 + _KEPT_WEIGHTS_MARGIN * (1 - reshard)
    if profile.structure.batch_norm:
        factor *= (1 + _SPLIT_STATISTICS_MARGIN * (dp * fsdp > 1)) * (_LAST_RESORT if microbatches > 1 else 1)
    return factor
