import signal
import threading

import pytest

import shardwise
from shardwise.distributed.errors import RemoteTraceback
from shardwise.distributed.world import world
from shardwise.errors import InputError, ShardwiseWarning
from tests.launch.jobs import finish, started

CELL = """
import torch
import shardwise

class Scaled(torch.nn.Linear):
    def forward(self, x):
        return scale * super().forward(x)

def build(width):
    print("on rank 0:", shardwise.is_main())
    torch.distributed.is_initialized() or shardwise.barrier()
    return Scaled(width, 1, bias=False), torch.distributed.get_world_size()

print("top level")
scale = 1
torch.manual_seed(5)
model, size = shardwise.spawn(build, 3, devices=2)
scale = 0
print(type(model) is Scaled, size, torch.equal(model.weight, Scaled(3, 1, bias=False).weight))
print(model(torch.ones(3)).abs().item())
"""


def test_code_that_has_no_file_and_no_main_guard_runs_once_and_gets_rank_0s_result():
    with started("-c", CELL) as process:
        assert finish(process) == (0, "top level\non rank 0: True\nTrue 2 True\n0.0\n", "")


def test_a_ranks_error_keeps_its_class_and_the_caller_its_streams_and_handlers(capsys):
    class Spilled(Exception):
        pass

    def spill():
        print("shown in the notebook")
        shardwise.barrier()
        if not shardwise.is_main():
            raise Spilled("on rank 1")
        shardwise.barrier()

    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(Spilled, match="on rank 1") as caught:
        shardwise.spawn(spill, devices=2)
    assert isinstance(caught.value.__cause__, RemoteTraceback)
    assert "first raised on rank 1" in str(caught.value.__cause__)
    assert capsys.readouterr() == ("shown in the notebook\n", "")
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


def test_inside_a_job_it_runs_on_that_jobs_ranks(ranks):
    assert ranks(2, lambda: shardwise.spawn(lambda base: base + world().rank, 10)) == [10, 10]


def test_a_job_of_another_size_than_was_asked_for_gets_a_warning(ranks):
    def spawn_two():
        with pytest.warns(ShardwiseWarning, match="asked for 2 devices, but ran on the 1 of the job"):
            return shardwise.spawn(lambda: world().size, devices=2)

    assert ranks(1, spawn_two) == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shardwise.spawn(None), "needs a function"),
        (lambda: shardwise.spawn(print, threading.Lock()), "cannot copy .*lock"),
        (lambda: shardwise.spawn(print, devices=0), "not a number of devices"),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(call, message):
    with pytest.raises(InputError, match=message):
        call()
