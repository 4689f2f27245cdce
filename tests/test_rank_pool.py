"""When the warm ranks are kept for the next test."""

import os

import pytest

from shardwise.distributed.world import world
from shardwise.errors import InputError
from tests.rank_pool import ON_GPU


def fail(kind, messages):
    if message := messages[world().rank]:
        raise kind(message)


@pytest.mark.parametrize(
    ("kind", "messages", "kept"),
    [
        (InputError, ["no", "no"], not ON_GPU),
        (InputError, ["no", "not here"], False),
        (InputError, ["no", None], False),
        (RuntimeError, ["no", "no"], False),
    ],
)
def test_only_a_refusal_that_all_ranks_raised_alike_keeps_them(ranks, kind, messages, kept):
    before = ranks(2, os.getpid)
    with pytest.raises(kind, match="no"):
        ranks(2, fail, kind, messages)
    assert (ranks(2, os.getpid) == before) == kept
    assert ranks(2, lambda: world().all_gather_object("test", world().rank)) == [[0, 1]] * 2
