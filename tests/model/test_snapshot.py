"""`Snapshot` names what changed in modules' attributes, and puts it back."""

from collections import deque
from contextlib import ExitStack

import torch
from torch import nn

from shardwise.model.patching import wrap_forward
from shardwise.model.snapshot import Snapshot


def stateful():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[0].calls, model[0].scale, model[0].spare = 0, 0.5, None
    model.history, model.cache, model.seen, model.queue = [1], {"a": 1}, set(), deque([1], maxlen=1)
    return model


def test_changes_are_named_and_taken_back_in_place():
    model = stateful()
    history, mean, snapshot = model.history, model[1].running_mean, Snapshot([model])
    for _ in range(2):
        model[0].calls += 1
        model[0].added = torch.ones(1)
        del model[0].spare
        model[1].running_mean = mean + 1
        model[1].eval()
        model.history.append(2)
        model.cache["a"] = 2
        model.seen.add(3)
        model.queue.append(4)
        assert set(snapshot.changed()) == {
            *("0.calls", "0.added", "0.spare", "1.running_mean", "1.training"),
            *("history", "cache", "seen", "queue"),
        }
        snapshot.restore()
        assert snapshot.changed() == []
        assert (model[0].calls, model[0].spare, hasattr(model[0], "added")) == (0, None, False)
        assert model[1].running_mean is mean
        assert model.history is history
        assert (history, model.cache, model.seen, list(model.queue)) == ([1], {"a": 1}, set(), [1])


def test_equal_numbers_hooks_and_overridden_forwards_are_no_change():
    model = stateful()
    snapshot = Snapshot([model])
    model[0].scale = float("0.5")
    model[0].register_forward_hook(lambda *_: torch.zeros(2, 2))
    with ExitStack() as undo:
        wrap_forward(undo, model[1], lambda _, x: x + 1)
        assert snapshot.changed() == []
        snapshot.restore()
        assert model(torch.randn(2, 2)).eq(1).all()
