"""Choosing the regions to split, and the form of each."""

from shardwise.model.pairs.check import PairTrial
from shardwise.model.pairs.experts import Stack, StackTrial, find_stacks
from shardwise.model.pairs.forms import gathered_form, local_forms, read_count
from shardwise.model.pairs.hosts import run_trials
from shardwise.model.pairs.layers import Layers, Linear
from shardwise.model.pairs.notes import gathered_notes, whole_notes
from shardwise.model.pairs.obstacles import Locality, judge_locality
from shardwise.model.pairs.regions import Region, find_regions
from shardwise.model.pairs.tally import Tally, moved
from shardwise.model.pairs.vocabulary import find_vocabularies
from shardwise.model.splits import Division, Experts, Matrix, Pair, Splits
from shardwise.model.trace import Trace
from shardwise.model.workload import Workload


def find_splits(workload: Workload, trace: Trace, *, check_degree: int | None) -> Splits:
    """With `check_degree=None` nothing is run, and the result is good for pricing but not for training."""
    if workload.is_fused:
        return Splits()
    layers = Layers(workload.model, trace, autocast=workload.policy.rules.autocast)
    regions = _choose(layers, trace)
    local, experts = _right_forms(workload, trace, layers, regions, check_degree)
    tally, obstacles = Tally(layers, trace), {}
    for region, locality in regions.items():
        if region in local:
            tally.add_pair(local[region], region.interior, locality.inner_weights)
            tally.join(region.crossed_cuts)
            if heads := region.heads:
                kind = "heads" if heads.grains == heads.query else "key/value heads"
                tally.require(heads.grains, f"{kind} of {region.name}")
        else:
            tally.add_pair(gathered_form(region))
            obstacles[region.name] = locality.obstacle or "its code does not give the same result on a share"
    for stack, form in experts.items():
        tally.add_experts(form, stack)
    for name in layers.attentions:
        tally.add_attention(name)
    paired = {layer for region in regions for layer in region.layers}
    inner_weights = {name for region in local for name in regions[region].inner_weights}
    embeddings, lone = find_vocabularies(layers, paired, inner_weights)
    for name in embeddings:
        tally.add_embedding(name)
    for head in lone:
        tally.add_pair(Pair((Matrix(head.name, False, Division.plain(head.outputs)),), (), local=False))
    notes = (*gathered_notes(obstacles), *whole_notes(layers, tally.divisions))
    return tally.splits(notes)


def _choose(layers: Layers, trace: Trace) -> dict[Region, Locality]:
    """Regions that share no layer, in the order of their calls. Attention goes first, then the heaviest."""
    judged = {region: judge_locality(region, layers, trace) for region in find_regions(layers, trace)}
    chosen = []
    taken: set[Linear] = set()
    for region in sorted(judged, key=lambda region: (region.heads is None, -region.items)):
        if taken.isdisjoint(region.layers):
            taken.update(region.layers)
            chosen.append(region)
    return {region: judged[region] for region in sorted(chosen, key=lambda each: each.rows[0].first.index)}


def _right_forms(
    workload: Workload, trace: Trace, layers: Layers, regions: dict[Region, Locality], degree: int | None
) -> tuple[dict[Region, Pair], dict[Stack, Experts]]:
    """One region or stack of each kind is tried, and the others take its form."""
    kinds = {region: _kind(region, each, layers) for region, each in regions.items() if not each.obstacle}
    interiors = {node for region in kinds for node in region.interior}
    stacks = [stack for stack in find_stacks(layers, trace) if interiors.isdisjoint(stack.interior)]
    firsts = {kind: region for region, kind in reversed(kinds.items())}
    pair_trials = {
        kind: PairTrial(region, local_forms(region, layers, regions[region]), regions[region].inner_weights)
        for kind, region in firsts.items()
    }
    stack_trials = {stack.kind: StackTrial(stack, stack.forms) for stack in reversed(stacks)}
    trials: list[PairTrial | StackTrial] = [*pair_trials.values(), *stack_trials.values()]
    trials = [trial for trial in trials if trial.forms]
    if degree is None:
        for trial in trials:
            trial.assume()
    elif trials:
        run_trials(workload, trace, trials, max(degree, 2))
    pairs = {
        region: moved(form, firsts[kind].host, region.host)
        for region, kind in kinds.items()
        if (form := pair_trials[kind].passed) is not None
    }
    return (
        {region: pair for region, pair in pairs.items() if _counts_hold(pair, layers)},
        {stack: found for stack in stacks if (found := stack_trials[stack.kind].passed) is not None},
    )


def _kind(region: Region, locality: Locality, layers: Layers) -> object:
    """Equal for regions that run the same operators, on the same shapes, in hosts of one class."""
    host = region.host
    nodes = sorted(region.interior, key=lambda node: node.index)
    return (
        type(layers.modules[host]),
        tuple(
            (matrix.layer.removeprefix(host), matrix.input_group) for matrix in gathered_form(region).columns
        ),
        tuple(sorted(name.removeprefix(host) for name in locality.inner_weights)),
        tuple((layer.name.removeprefix(host), layer.inputs, layer.outputs) for layer in region.layers),
        tuple(
            (node.module.removeprefix(host), node.operator, node.random, *(x.shape for x in node.inputs))
            for node in nodes
        ),
    )


def _counts_hold(pair: Pair, layers: Layers) -> bool:
    return all(
        read_count(layers.modules[count.module], count.path) == count.division.sections[0]
        for count in pair.counts
    )
