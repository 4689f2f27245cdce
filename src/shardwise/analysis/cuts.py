"""What a pipeline must send across each cut, and which segments need each parameter.

A later stage replays the glue on placeholders. So for everything that it really uses, we walk back
through the glue until we reach a tensor that passed a unit's boundary. That one is sent.
"""

from collections import defaultdict
from collections.abc import Iterator

from shardwise.analysis.trace import Trace, Value
from shardwise.spec.structure import Cut, Slot

Use = tuple[Value, int]
"""A value, and how many nodes had run when it was used."""


class Crossings:
    """The tensors of a trace that cross from one unit's call to a later one."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.derived = _derived_from_units(trace)
        self._reads = [
            (node.segment, (value, node.index))
            for node in trace.nodes
            if node.read_by_host and node.call is None
            for value in node.inputs
        ]
        self._results = [(value, len(trace.nodes)) for value in trace.results]
        self._call_uses: list[set[Use]] = [{(x, call.start) for x in call.inputs} for call in trace.calls]
        for node in trace.nodes:
            if node.call is not None:  # A unit may also reach a tensor by an attribute or an object.
                outside = (x for x in node.inputs if x.producer is None or x.producer.call != node.call)
                self._call_uses[node.call].update((value, trace.calls[node.call].start) for value in outside)

    def cuts(self) -> list[Cut]:
        """The cut before each call. It works backwards, since each needs what the next one still needs."""
        calls = self._trace.calls
        uses = {use for _, use in self._reads} | set(self._results)
        cuts = []
        for position in reversed(range(1, len(calls))):
            slots, uses, passed = self._walk(uses | self._call_uses[position], position)
            escaped = (x.producer for x in passed if x.producer and x.producer.call is not None)
            source = min((node.call for node in escaped if node.call is not None), default=position)
            refusal = None
            if source < position:
                refusal = f"a tensor leaves {calls[source].unit} other than by its return value"
            entry = tuple(leaf for leaf, x in enumerate(calls[position].inputs) if x in self.derived)
            random_nodes = (x.producer for x in passed if x.producer and x.producer.random)
            shares_rng = any(node.index < calls[position].start for node in random_nodes)
            cuts.append(Cut(slots=tuple(sorted(slots)), refusal=refusal, shares_rng=shares_rng, entry=entry))
        return [Cut(refusal="nothing comes before it"), *reversed(cuts)]

    def parameter_segments(self) -> dict[str, set[int]]:
        """The segments that need each parameter that an operator touched."""
        last = len(self._trace.calls) - 1
        segments: dict[str, set[int]] = defaultdict(set)
        for position, uses in enumerate(self._call_uses):
            for name in self._parameters_behind(uses, position):
                segments[name].add(position)
            # If a stage starts at this call, the stage before computes its arguments.
            sent = {use for use in uses if use[0] in self.derived}
            for name in self._parameters_behind(sent, position):
                segments[name].add(max(position - 1, 0))
        for name in self._parameters_behind(set(self._results), last + 1):
            segments[name].add(last)
        for segment, use in self._reads:
            for name in self._parameters_behind({use}, segment + 1):
                segments[name].update(range(segment, last + 1))
        return segments

    def _parameters_behind(self, uses: set[Use], position: int) -> Iterator[str]:
        _, _, passed = self._walk(uses, position, entry=False)
        return (value.parameter for value in passed if value.parameter and value.producer is None)

    def _walk(
        self, uses: set[Use], position: int, *, entry: bool = True
    ) -> tuple[set[Slot], set[Use], set[Value]]:
        """The slots before call `position` at which the walk ends, the uses that earlier cuts must still
        serve, and the values that it passed."""
        start = self._trace.calls[position].start if position < len(self._trace.calls) else None
        slots: set[Slot] = set()
        remaining: set[Use] = set()
        passed: set[Value] = set()
        pending = list(uses)
        while pending:
            value, time = use = pending.pop()
            node = value.producer
            if node is not None and (start is None or node.index < start):
                remaining.add(use)
            if value in self.derived and value.slots:
                slot_time, slot = value.slots[0]
                is_entry = entry and (slot.call, slot.side) == (position, "input")
                if slot_time <= time and (slot.call < position or is_entry):
                    slots.add(slot)
                    continue
            if value not in passed:
                passed.add(value)
                if node is not None and node.call is None:
                    pending.extend((source, node.index) for source in node.inputs)
        return slots, remaining, passed


def _derived_from_units(trace: Trace) -> set[Value]:
    derived: set[Value] = set()
    for node in trace.nodes:
        if node.call is not None or any(value in derived for value in node.inputs):
            derived.update(node.outputs)
    return derived
