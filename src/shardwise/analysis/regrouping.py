"""Checking that an example's loss does not depend on how it is padded, or on what it is packed with.

Labels cannot show that, since it rests on the values of masks. So short examples run alone and beside a long
one, and each term of the loss must add up. Parameters that are all zero get other values for this.
"""

from dataclasses import replace

from shardwise.analysis.loss_terms import LossNormalization
from shardwise.analysis.slice_check import FEWEST_ROWS, check_slices
from shardwise.data.batch import fingerprint
from shardwise.data.collation import Collation, is_packed, sizes_alone
from shardwise.data.uncollated import Uncollated
from shardwise.model.out_of_memory import is_out_of_memory
from shardwise.model.probe import Probe
from shardwise.model.rng import fixed_randomness
from shardwise.model.watch import Site

NEWS = "(collate)"
"""The scope of the sites that stand for `Collation.news`. No forward reaches them."""


def news_sites(collation: Collation, batch: Uncollated) -> list[Site]:
    return [Site(NEWS, "collate", (), news, 0) for news in collation.news(batch)]


def check_regrouping(probe: Probe, normalization: LossNormalization) -> str | None:
    """Why slices of the example that are collated apart do not add up. None if they do, or it is collated."""
    batch = probe.workload.example
    if not isinstance(batch, Uncollated):
        return None
    packs = is_packed(batch)
    what = "which examples are packed together" if packs else "the amount of padding"
    for short, long in _contrasts(batch, packs):
        workload = replace(probe.workload, example=batch.select([short, short, long]))
        try:
            with probe.of(workload).without_zeros() as disturbed:
                check = check_slices(disturbed, normalization, FEWEST_ROWS)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"the loss may depend on {what}: a check of that fails ({type(error).__name__})"
        if check.terms_add_up is None:
            return f"the loss may depend on {what}, and the device has no room to check that"
        if not (check.adds_up and check.terms_add_up):
            if _has_unfixed_draws(workload.example):
                return f"the loss may depend on {what}, which the collate function's random numbers hide"
            return f"the loss depends on {what}"
    return None


def _has_unfixed_draws(batch: Uncollated) -> bool:
    """Only torch's random numbers can be made the same in any slice."""
    with fixed_randomness():
        return len({fingerprint(batch.with_seed(seed).collated()) for seed in range(4)}) > 1


def _contrasts(batch: Uncollated, packs: bool) -> list[tuple[int, int]]:
    """Pairs of rows. In each dimension that varies, some pair's second row is much longer than its first."""
    sizes, pairs = sizes_alone(batch), list[tuple[int, int]]()
    for key in dict.fromkeys(key for each in sizes.values() for key in each):
        size = {row: each.get(key, 0) for row, each in sizes.items()}
        short, long = min(size, key=size.__getitem__), max(size, key=size.__getitem__)
        spread = size[long] - size[short]
        if spread and not any(2 * (size[second] - size[first]) >= spread for first, second in pairs):
            shorter = sorted((row for row in size if size[row] < size[long]), key=size.__getitem__)
            # The shortest may have no target that counts.
            pairs += dict.fromkeys([(short, long), (shorter[len(shorter) // 2], long)])
    return pairs or [(0, len(batch) - 1)] * packs
