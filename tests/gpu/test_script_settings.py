"""A whole job under settings that GPU scripts often have."""

import pytest
import torch
from torch import nn
from torch.utils.data import RandomSampler

import shardwise


def job(layout, folder, *, dtype=torch.float32, **options):
    """The figures of steps, evaluation and a resumed run. The loss makes a tensor on the default device."""

    def build():
        torch.manual_seed(0)
        with torch.device("cpu"):
            blocks = (nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)) for _ in range(2))
            model, rows = nn.Sequential(*blocks), torch.randn(12, 8).to(dtype)
        nn.init.zeros_(model[1][2].bias)
        model, rows = model.to(torch.get_default_device()), rows.to(torch.get_default_device())
        loader = shardwise.Loader(rows, 4, shuffle=True)
        optimizer = torch.optim.AdamW(model.parameters())
        settings = {"layout": layout, "clip_norm": 1.0, "ema": 0.9} | options
        return shardwise.Trainer(model, optimizer, loss, loader, **settings), loader

    def loss(model, x):
        return (model(x) - torch.ones(8).to(x.device)).square().mean(), {"one": 1.0}

    trainer, loader = build()
    with trainer:
        figures = [trainer.step(batch).loss for batch in trainer.batches(loader)]
        figures.append(trainer.evaluate(loader)["loss"])
        figures.append(float(trainer.predict(loader.example(), lambda model, x: model(x)).sum()))
        trainer.save(folder / "state", extra={"best": torch.ones(2, device="cpu")})
        trainer.export(folder / "weights")
        going_on = [trainer.step(batch).loss for batch in trainer.batches(loader)]
    options["init_from"] = folder / "weights"
    trainer, loader = build()
    with trainer:
        assert trainer.load(folder / "state")["best"].is_cpu
        assert [trainer.step(batch).loss for batch in trainer.batches(loader)] == going_on
    return figures + going_on


@pytest.mark.parametrize("layout", ["dp=2,zero=1", "fsdp=2", "tp=2", "pp=2,microbatches=2"])
def test_cuda_as_the_default_device_changes_nothing(ranks, tmp_path, layout):
    def both():
        expected = job(layout, tmp_path / "plain")
        torch.set_default_device("cuda")
        try:
            assert job(layout, tmp_path / "default") == pytest.approx(expected)
            assert torch.ones(1).is_cuda
        finally:
            torch.set_default_device(None)

    ranks(2, both)


@pytest.mark.parametrize("layout", ["fsdp=2,microbatches=1", "pp=2,microbatches=2"])
def test_bf16_inputs_train_as_those_that_autocast_rounds(ranks, tmp_path, layout):
    def both():
        expected = job(layout, tmp_path / "wide", precision="bf16")
        assert job(layout, tmp_path / "half", precision="bf16", dtype=torch.bfloat16) == expected

    ranks(2, both)


def test_under_a_default_device_loaders_empty_weights_and_profiles_are_as_without(ranks):
    class Noise:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return torch.randn(2)

    def observe():
        sampled = shardwise.Loader(list(range(9)), 9, sampler=RandomSampler(range(9)))
        with shardwise.empty_weights():
            model = nn.Linear(4, 4)
        job = model, torch.optim.AdamW(model.parameters()), lambda m, x: m(x).sum(), torch.ones(4, 4)
        profile = shardwise.profile(*job)
        with shardwise.Trainer(*job, seed=0) as trainer:
            return sampled.example().tolist(), profile, trainer.state_dict()["weight"].tolist()

    def both():
        expected = observe()
        torch.set_default_device("cuda")
        try:
            assert observe() == expected
            first, second = (shardwise.Loader(Noise(), 3).example() for _ in range(2))
            assert first.is_cuda
            assert torch.equal(first, second)
            assert len(list(shardwise.Loader(Noise(), 3, num_workers=1, multiprocessing_context="fork"))) == 2
        finally:
            torch.set_default_device(None)

    ranks(1, both)
