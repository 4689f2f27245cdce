"""What in a trace keeps a region's interior from running on each rank's own share."""

from dataclasses import dataclass, field

from torch import nn

from shardwise.model.pairs.layers import Layers, within
from shardwise.model.pairs.regions import Region
from shardwise.model.trace import Node, Trace


@dataclass
class Locality:
    obstacle: str | None = None
    inner_weights: set[str] = field(default_factory=set)
    """Weights that act on the interior alone, such as a norm over each head."""
    draws: bool = False


def judge_locality(region: Region, layers: Layers, trace: Trace) -> Locality:
    """Rules out what comparing values cannot see: lost gradients, and ranks that would diverge."""
    inside = region.interior | {use.product for column in region.columns for use in column.uses}
    obstacle = _obstacle(region, inside, layers, trace)
    if obstacle is not None:
        return Locality(obstacle)
    side = _side_inputs(region, inside, layers)
    if side is None:
        return Locality("it mixes in a tensor that needs the gradient of all its parts")
    weights, feeders = side
    draws = any(node.random for node in region.interior)
    if any(node.random for node in feeders) or (draws and not _can_fork_generator(region, trace)):
        return Locality("its random draws cannot be kept apart from those that all ranks share")
    return Locality(None, weights, draws)


def _obstacle(region: Region, inside: set[Node], layers: Layers, trace: Trace) -> str | None:
    if region.leaks:
        return "its inner results are also used elsewhere"
    sources = (use.source for row in region.rows for use in row.uses)
    if any(row.inputs != region.width for row in region.rows) or any(
        source.producer not in inside for source in sources
    ):
        return "its last layer also takes other inputs"
    if any(node.read_by_host for node in region.interior):
        return "Python reads its inner results"
    if region.heads is not None and region.heads.query == 1:
        return "it has a single head"
    host = region.host
    if any(within(name, host) for name in trace.changed_buffers):
        return "it changes buffers"
    if any(hides_dropout(module) for module in layers.modules[host].modules()):
        return "its dropout cannot be seen in eval mode (call model.train() before this)"
    return None


def hides_dropout(module: nn.Module) -> bool:
    if module.training:
        return False
    is_dropout = "drop" in type(module).__name__.lower()
    rates = (value for name, value in vars(module).items() if is_dropout or "drop" in name)
    return any(type(rate) is float and 0 < rate < 1 for rate in rates)


def _can_fork_generator(region: Region, trace: Trace) -> bool:
    """Whether the draws between the last column and the last row are exactly the interior's."""
    opens, closes = region.columns[-1].uses, region.rows[-1].uses
    if region.crossed_cuts or len(opens) != len(closes):
        return False
    order = [use.product.index for turn in zip(opens, closes, strict=True) for use in turn]
    spans = (trace.nodes[first:last] for first, last in zip(order[::2], order[1::2], strict=True))
    drawn = {node for span in spans for node in span if node.random}
    # A mask with a shape of its own may be meant for all features alike, as in stochastic depth.
    makers = (node.inputs[0].producer for node in drawn if node.inputs)
    own_shape = any(maker and maker.operator.startswith("aten.new_") for maker in makers)
    return order == sorted(order) and not own_shape and drawn == {n for n in region.interior if n.random}


def _side_inputs(region: Region, inside: set[Node], layers: Layers) -> tuple[set[str], set[Node]] | None:
    """The weights and operators behind the interior's other inputs.

    None if a gradient, of which each rank has only a part, would flow anywhere else.
    """
    calls = {node.call for node in inside}
    columns = {column.name for column in region.columns}
    weights: set[str] = set()
    feeders: set[Node] = set()
    waiting = [value for node in region.interior if node.module not in columns for value in node.inputs]
    while waiting:
        value = waiting.pop()
        node = value.producer
        if node in inside or node in feeders:
            continue
        if node is None or node.call not in calls:
            if node is None and value.weight is not None:
                weights.add(value.weight)
            elif value.requires_grad:
                return None
        elif node.module in layers.linears:
            return None
        else:
            feeders.add(node)
            waiting += [] if node.ignores_values else node.inputs
    inner = {name for name in weights if _stays_within(name, inside, feeders, layers)}
    return None if any(layers.weights[name].requires_grad for name in weights - inner) else (inner, feeders)


def _stays_within(weight: str, inside: set[Node], feeders: set[Node], layers: Layers) -> bool:
    """Whether a weight acts on the interior and on nothing else."""
    waiting = list(layers.readers[weight])
    seen = set(inside)
    while waiting:
        node = waiting.pop()
        if node not in seen and node.operator != "aten.detach":
            if node not in feeders:
                return False
            seen.add(node)
            waiting += [later for value in node.outputs for later in value.consumers]
    return len(layers.owners[weight]) == 1
