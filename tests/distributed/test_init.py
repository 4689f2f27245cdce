import pickle

import pytest
import torch

from shardwise.distributed.env import RankEnv
from shardwise.distributed.init import check_gpus, set_device
from shardwise.distributed.pickling import unpickle
from shardwise.errors import InputError


def pretend_gpus(monkeypatch, count):
    """Returns the list of GPUs that get selected."""
    selected = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    return selected


@pytest.mark.parametrize(("visible", "local_rank", "index"), [(4, 3, 3), (1, 3, 0), (4, None, 2)])
def test_a_rank_selects_its_own_gpu_and_no_other(monkeypatch, visible, local_rank, index):
    selected = pretend_gpus(monkeypatch, visible)
    assert set_device(RankEnv(rank=6, world_size=8, local_rank=local_rank)) == torch.device("cuda", index)
    assert selected == [index]


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    pretend_gpus(monkeypatch, 2)
    with pytest.raises(InputError, match="at least 3 ranks, but has 2 GPUs"):
        set_device(RankEnv(rank=2, world_size=4, local_rank=2))


@pytest.mark.parametrize(
    ("gpus", "message"),
    [(["a", "b", "a"], "Ranks 0 and 2 would share one GPU"), (["a", None], "No GPU is visible to rank 1")],
)
def test_ranks_that_nccl_could_not_join_are_refused(gpus, message):
    check_gpus([None, None])
    check_gpus(["a", "b"])
    with pytest.raises(InputError, match=message):
        check_gpus(gpus)


def test_a_tensor_from_another_ranks_gpu_does_not_go_back_there(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:99")
        pickled = pickle.dumps({"sent": torch.arange(3.0)})
    with pytest.raises(RuntimeError, match="CUDA"):
        pickle.loads(pickled)
    assert unpickle(pickled)["sent"].tolist() == [0, 1, 2]
