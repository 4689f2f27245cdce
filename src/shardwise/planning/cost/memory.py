"""What a device holds at its peak: in its first backward, in a later one, or in the update."""

from typing import NamedTuple

import numpy as np

from shardwise.planning.cost.activations import Sizes
from shardwise.planning.cost.parameters import Gathering, ParameterBytes, ParameterTables
from shardwise.planning.cost.ranges import Array, Series
from shardwise.spec.layout import Layout
from shardwise.spec.profile import Profile


class StageBytes(NamedTuple):
    """`saved` adds up over a position's stages. The rest comes and goes while one of them runs."""

    saved: Array
    activation_rise: Array
    """How far one microbatch's activations rise above what it saves."""
    first_rise: Array
    """The same with the gradients, which the first backward allocates as it frees activations."""
    later_rise: Array
    """The same where gradients exist, so that each new one lives only until it has been added."""
    largest_gradient: Array
    largest_unit: Array


class DeviceBytes(NamedTuple):
    parameters: Array
    gradients: Array
    optimizer: Array
    activations: Array
    buffers: Array

    @property
    def total(self) -> Array:
        total: Array = self.parameters + self.gradients + self.optimizer + self.activations + self.buffers
        return total


class Activations:
    """One microbatch's memory, segment by segment."""

    def __init__(
        self,
        sizes: Sizes,
        holdings: ParameterTables,
        rows: int,
        tp: int,
        recomputed: Array,
        *,
        pipelined: bool,
        gathering: Gathering,
    ) -> None:
        self._holdings = holdings
        unit, glue = sizes.unit(rows, tp), sizes.glue(rows, tp)
        unit_saved = np.where(
            recomputed, unit.recomputed_saved, np.maximum(unit.saved - gathering.unsaved_bytes(holdings), 0)
        )
        self.saved = Series(unit_saved + glue.saved)
        self._entry, self._entry_gradient = sizes.entry.at(rows), sizes.entry_gradient.at(rows)
        # A ReLU's output is saved once in the whole model. Across a cut, each side keeps its own copy.
        shared = sizes.entry_saved.at(rows) * ~np.append(False, recomputed)
        self._sent, self._received = self._entry - shared, shared * ~np.append(recomputed, False)

        before = self.saved.before[:-1]
        # A recomputed unit keeps its input itself, where its peaks take it to be an earlier unit's.
        before_unit = before + sizes.entry_saved.at(rows)[:-1] * recomputed
        gathered = sizes.gathered_bytes(rows) * (tp > 1)
        forward = before + np.maximum(
            np.maximum(unit.forward_peak, 2 * gathered), unit_saved + glue.forward_peak
        )
        glue_backward = before + unit_saved + glue.backward_peak
        again = (unit.forward_peak + self._entry_gradient[1:]) * recomputed
        unit_backward = before_unit + np.maximum(unit.backward_peak, np.maximum(again, gathered))
        self._forward = Series(forward)
        self._activations = Series(np.maximum(forward, np.maximum(glue_backward, unit_backward)))
        self.whole_rise_bytes = float(self._activations.values.max()) - self.saved.total

        newest = holdings.newest_loose_gradient_bytes if gathering.sharded else holdings.newest_gradient_bytes
        started = holdings.started_bytes
        unit_first = np.maximum(unit_backward + newest, before + started.values)
        self._first = Series(np.maximum(glue_backward, unit_first) - started.before[1:])
        waiting = (holdings.loose_waiting_bytes if gathering.sharded else holdings.waiting_bytes) * (
            not pipelined
        )
        self._later = Series(np.maximum(glue_backward, unit_backward + newest) + waiting)
        # One unit in use, the next being gathered and the last one's gradient being scattered.
        unit_bytes = holdings.unit_bytes * gathering.reshards
        in_use = unit_bytes + holdings.unit_gradient_bytes
        arriving, scattering = np.append(0, unit_bytes[:-1]), np.append(holdings.unit_trainable_bytes[1:], 0)
        # Then its gradient is copied into the buffer that is scattered, beside the next two units.
        copying = holdings.unit_gradient_bytes + holdings.unit_trainable_bytes
        alone = np.maximum(in_use, copying)
        self._units = Series(
            arriving + np.maximum(in_use + scattering, copying + np.append(0, arriving[:-1]))
        )
        self._short_stage_units = alone, np.maximum(alone, in_use + scattering), alone + arriving

    def of(self, starts: Array, stops: Array) -> StageBytes:
        """A stage keeps what it sends until that microbatch's backward, and has room for one message."""
        message = np.maximum(self._entry[starts], self._entry_gradient[stops])
        base = self.saved.before[stops] - message
        forward = self._forward.max(starts, stops)
        first = self._first.max(starts, stops) + self._holdings.started_bytes.before[stops]
        return StageBytes(
            saved=self.saved.sum(starts, stops) + self._received[starts] + self._sent[stops],
            activation_rise=self._activations.max(starts, stops) - base,
            first_rise=np.maximum(forward, first) - base,
            later_rise=np.maximum(forward, self._later.max(starts, stops)) - base,
            largest_gradient=self._holdings.largest_gradient_bytes.max(starts, stops),
            largest_unit=self._gathered(starts, stops),
        )

    def _gathered(self, starts: Array, stops: Array) -> Array:
        """A stage of one or two units has no unit with both neighbours."""
        alone, first, second = self._short_stage_units
        short = np.where(stops - starts == 1, alone[starts], np.maximum(first[starts], second[stops - 1]))
        return np.where(stops - starts > 2, self._units.max(starts, stops), short)


def stored_bytes(held: ParameterBytes, fsdp: int, owners: int) -> tuple[Array, Array]:
    """A device's weights, and the fp32 masters beside them, which `zero` divides among `owners`.

    `fsdp` stores only its shard of the masters, and rounds it for each gather.
    """
    rounded = held.rounded_bytes * (fsdp == 1)
    return (held.bytes - rounded) / fsdp, 2 * rounded / owners


def device_bytes(
    profile: Profile,
    layout: Layout,
    held: ParameterBytes,
    stage: StageBytes,
    live: Array,
    rows: int,
    microbatches: int,
) -> DeviceBytes:
    """For a position whose replica has `rows`, and that keeps `live` of its `microbatches` at once."""
    gradients = held.trainable_bytes / layout.fsdp
    owners = layout.dp if layout.zero else 1
    updated = gradients / owners
    optimizer = profile.optimizer
    at_once = updated if optimizer.updates_all_at_once else np.minimum(updated, stage.largest_gradient)
    lasting = held.loose_bytes if layout.reshard else held.gathered_bytes
    gathered = (lasting + held.loose_trainable_bytes + stage.largest_unit) * (layout.fsdp > 1)
    parameters, masters = stored_bytes(held, layout.fsdp, owners)

    if layout.replicas > 1:  # The buckets outlive the step.
        activations, passing = live * stage.saved + stage.later_rise, gradients
    else:
        activations = live * stage.saved + stage.activation_rise
        passing = np.maximum(stage.first_rise - stage.activation_rise, 0)
        if microbatches > 1:
            later = np.minimum(live, microbatches - 1) * stage.saved + stage.later_rise
            is_later = later + gradients > activations + passing
            activations, passing = (
                np.where(is_later, later, activations),
                np.where(is_later, gradients, passing),
            )
    scratch = optimizer.scratch_ratio * at_once
    in_update = gradients + scratch > activations + passing + gathered
    return DeviceBytes(
        parameters=parameters + profile.constant_bytes,
        gradients=np.where(in_update, gradients, passing),
        optimizer=masters + updated * (optimizer.state_ratio + profile.keeps_average),
        activations=np.where(in_update, 0.0, activations) + profile.batch_bytes.at(rows),
        buffers=np.where(in_update, scratch, gathered),
    )
