"""The errors are written in the form that torch gives NCCL's."""

import pytest
import torch.distributed as dist

from shardwise.distributed.errors import is_lost_contact
from shardwise.distributed.world import world
from shardwise.errors import RankError

SYSTEM = (
    "NCCL error in: NCCLUtils.cpp:94, unhandled system error (run with NCCL_DEBUG=INFO for details)\n"
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.\n"
    "Last error:\n"
)
CUDA = "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error\nncclUnhandledCudaError:\nLast error:\n"
FRAMES = "\nException raised from create at NCCLUtils.cpp:94 (most recent call first):\nframe #0: c10::Error"


def message_for(text):
    with pytest.raises(RankError) as caught, world().watching("step", 60):
        raise dist.DistBackendError(text)
    assert not is_lost_contact(caught.value)  # The launcher would show another rank's error in its place.
    return str(caught.value)


def test_an_error_is_quoted_with_its_usual_cause(ranks):
    advice = {
        SYSTEM + "Error while creating shared memory segment /dev/shm/nccl-x": "which Docker makes 64 MB",
        SYSTEM: "--shm-size=1g",
        SYSTEM + "socketStartConnect: Connect to 10.0.0.2 failed": "hosts cannot reach",
        CUDA + "Cuda failure 2 'out of memory'": "lower memory_limit",
        CUDA + "Cuda failure 101 'invalid device ordinal'": "--gpus-per-node",
        CUDA + "Something new": "NCCL_DEBUG=INFO shardwise run --log-dir",
    }
    by_rank = ranks(2, lambda: [message_for(text + FRAMES) for text in advice])
    ranks.discard(2)
    for (text, expected), message in zip(advice.items(), by_rank[1], strict=True):
        assert message.startswith(f"NCCL failed on rank 1 in step: {' '.join(text.split())}\n")
        assert expected in message


def test_an_error_that_tells_of_a_lost_peer_is_not_the_first_cause():
    echo = "NCCL error: remote process exited or there was a network error\nncclRemoteError: A call failed"
    assert is_lost_contact(dist.DistBackendError(echo))
    assert not is_lost_contact(dist.DistBackendError(SYSTEM))
