"""A program written against release 0.1.0, with every argument by keyword. It may grow, but never change.

It imports nothing from the other tests, so that it also runs against that release's source.
"""

import inspect
import json
import shlex
import sys
from functools import partial
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import shardwise
from shardwise.cli.main import main

NAMES = """Loader NoFitError Plan ShardwiseError ShardwiseWarning StepResult Trainer barrier device
    empty_weights is_main main_first plan profile spawn"""
LAYOUT_KEYS = "dp fsdp tp pp zero microbatches schedule recompute"
TIME_FIELDS = "compute_seconds update_seconds communication_seconds bubble_seconds"
MEMORY_FIELDS = (
    "weight_bytes gradient_bytes optimizer_bytes activation_bytes buffer_bytes reserve_bytes limit_bytes"
)
STAGE_FIELDS = "start stop first_unit last_unit weight_bytes entry_bytes"
SPAN_FIELDS = "position stage microbatch backward start_seconds stop_seconds"
PLAN_FIELDS = """layout stages recomputed shares axes bucket_bytes model model_digest weight_items cluster
    devices batch_size precision step_seconds time memory measured expected_error reasons notes ruled_out
    alternatives data_parallel_seconds timeline peak_bytes tensor_bytes fits"""
JSON_KEYS = """version layout step_seconds time peak_bytes tensor_bytes fits memory stages shares measured
    expected_error reasons notes ruled_out alternatives scaling"""


def values(thing, names):
    return attrgetter(*names.split())(thing)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 8))


def distil(teacher, model, batch):
    error = model(batch[0]) - teacher(batch[0])
    return error.square().mean(), {"distance": error.abs().mean()}


def train_and_resume(folder):
    with shardwise.main_first():
        assert (folder / "mark").exists() != shardwise.is_main()
        (folder / "mark").touch()
    shardwise.barrier()
    model, teacher, rows = network(), nn.Linear(8, 8), torch.randn(14, 8)
    loss, batch = partial(distil, teacher), [rows[:4]]
    plain = network()
    plain_loss, plain_metrics = loss(plain, batch)
    plain_loss.backward()

    def trainer_of(model, layout, init_from):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        loader = shardwise.Loader(
            dataset=TensorDataset(rows), batch_size=4, shuffle=True, seed=1, drop_last=True, num_workers=0
        )
        trainer = shardwise.Trainer(
            model=model,
            optimizer=optimizer,
            loss=loss,
            example=loader,
            layout=layout,
            count=lambda batch: len(batch[0]),
            scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
            scheduler_step="update",
            clip_norm=1.0,
            precision="fp32",
            compile=False,
            frozen=[teacher],
            ema=0.5,
            init_from=init_from,
            seed=3,
            memory_limit="1GiB",
            timeout=120,
        )
        return trainer, loader

    trainer, loader = trainer_of(model, "dp=2,zero=1", None)
    assert isinstance(trainer.plan, shardwise.Plan)
    assert (trainer.replica, trainer.replicas, trainer.steps) == (int(not shardwise.is_main()), 2, 0)
    assert (len(loader), len(loader.dataset), loader.batch_size) == (3, 14, 4)
    assert [len(inputs) for (inputs,) in loader] == [4, 4, 4]
    loader.load_state_dict(state=loader.state_dict())
    gradients = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(trainer.gradients(batch=batch), gradients)
    outputs = trainer.predict(batch=batch, fn=lambda model, batch: model(batch[0]))
    torch.testing.assert_close(outputs, plain(batch[0]))
    scores = trainer.evaluate(batches=[batch], metrics=lambda model, batch: {"input": batch[0].mean()})
    assert (scores["loss"], scores["input"]) == pytest.approx((plain_loss.item(), batch[0].mean().item()))

    result = trainer.step(batch=[batch[0].chunk(2)[trainer.replica]], local=True)
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
    assert isinstance(result, shardwise.StepResult)
    assert (result.loss, result.grad_norm) == pytest.approx((plain_loss.item(), norm.item()))
    assert (result.metrics, result.skipped) == (
        pytest.approx({"distance": plain_metrics["distance"].item()}),
        False,
    )
    for share in trainer.batches(loader=loader):
        trainer.step(batch=share)

    trained = trainer.state_dict(main_only=False)
    assert bool(trainer.state_dict(main_only=True)) == shardwise.is_main()
    with trainer.gathered(ema=True) as averaged:
        average = {name: tensor.clone() for name, tensor in averaged.state_dict().items()}
    trainer.save(path=folder / "checkpoint", extra={"epoch": 1})
    trainer.export(path=folder / "average", ema=True)
    trainer.close(restore=True)
    torch.testing.assert_close(model.state_dict(), trained, rtol=0, atol=0)

    with shardwise.empty_weights():
        empty = network()
    with trainer_of(empty, folder / "checkpoint" / "plan.json", folder / "average")[0] as resumed:
        torch.testing.assert_close(resumed.state_dict(), average, rtol=0, atol=0)
        assert (resumed.load(path=folder / "checkpoint"), resumed.steps) == ({"epoch": 1}, 4)
        torch.testing.assert_close(resumed.state_dict(), trained, rtol=0, atol=0)
    return shardwise.device(), trained, average


@pytest.fixture
def command(monkeypatch, capfd, tmp_path):
    """Gives a command line's exit status, output and errors."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["shardwise", *shlex.split(line)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capfd.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


def test_the_public_names():
    assert set(NAMES.split()) <= set(shardwise.__all__)
    assert all(map(callable, values(shardwise, NAMES)))
    assert issubclass(shardwise.NoFitError, shardwise.ShardwiseError)
    assert issubclass(shardwise.ShardwiseWarning, UserWarning)
    assert inspect.signature(shardwise.spawn).bind(fn=print, devices=2).arguments["fn"] is print
    result = shardwise.StepResult(loss=1.0, metrics={}, grad_norm=2.0, skipped=False)
    assert values(result, "loss metrics grad_norm skipped") == (1.0, {}, 2.0, False)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_training_saving_and_reading_a_checkpoint(command, monkeypatch, tmp_path):
    from torch.distributed import checkpoint

    from shardwise.checkpoint.storage import CheckpointReader

    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    device, trained, average = shardwise.spawn(train_and_resume, tmp_path, devices=2)
    assert device == torch.device("cpu")

    read = {f"model.{name}": torch.empty_like(tensor) for name, tensor in trained.items()}
    checkpoint.load(read, storage_reader=CheckpointReader(path=tmp_path / "checkpoint"))
    torch.testing.assert_close(list(read.values()), list(trained.values()), rtol=0, atol=0)
    for flag, expected in (("", trained), ("--ema", average)):
        assert command(f"export {flag} checkpoint out.safetensors")[0] == 0
        torch.testing.assert_close(load_file("out.safetensors"), expected, rtol=0, atol=0)


def test_planning_alone():
    model, teacher = network(), nn.Linear(8, 8)
    profile = shardwise.profile(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters()),
        loss=partial(distil, teacher),
        example=[torch.zeros(4, 8)],
        precision="bf16",
        frozen=teacher,
        count="rows",
    )
    plan = partial(shardwise.plan, profile=profile, cluster="2x4xH100", batch_size=64, network="100Gbit")
    given = plan(
        layout="dp=2,fsdp=2,tp=1,pp=2,zero=1,microbatches=4,schedule=gpipe,recompute=1", memory_limit="20GiB"
    )
    assert values(given.layout, LAYOUT_KEYS) == (2, 2, 1, 2, 1, 4, "gpipe", 1)
    assert None not in values(given, PLAN_FIELDS)
    assert values(given, "devices batch_size precision measured fits") == (8, 64, "bf16", False, True)
    assert sum(values(given.time, TIME_FIELDS)) == pytest.approx(given.step_seconds)
    *parts, limit_bytes = values(given.memory[0], MEMORY_FIELDS)
    assert (sum(parts[:-1]), sum(parts)) == values(given.memory[0], "tensor_bytes peak_bytes")
    assert limit_bytes == 20 * 2**30
    assert values(given.stages[0], STAGE_FIELDS)[:3] == (0, given.stages[1].start, "0")
    assert values(given.timeline[0], SPAN_FIELDS)[:4] == (0, 0, 0, False)
    assert plan(layout=given).layout == given.layout

    best = plan(layout="auto")
    assert all(isinstance(each, shardwise.Plan) for each in (best, best.alternatives[0]))
    assert str(best.layout) in best.explain()
    assert not plan(layout="single", memory_limit=1000).fits
    with pytest.raises(shardwise.NoFitError):
        plan(memory_limit=1000)


def test_the_plan_command(command):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}
    Path("config.json").write_text(
        json.dumps({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], **sizes})
    )
    status, out, err = command(
        "plan --cluster 2x2xH100 --network 100Gbit --layout dp=2,pp=2 --precision bf16 --batch-size 8 "
        "--seq-len 16 --memory-limit 20GiB --scale --json --html plan.html -o plan.json hf:."
    )
    assert status == 0, err
    plan = json.loads(out)
    for part, keys in (
        (plan, JSON_KEYS),
        (plan["layout"], LAYOUT_KEYS),
        (plan["time"], TIME_FIELDS),
        (plan["memory"][0], MEMORY_FIELDS),
        (plan["stages"][0], STAGE_FIELDS),
        (plan["scaling"], "points worthwhile_devices verdict"),
        (
            plan["scaling"]["points"][0],
            "devices fits layout step_seconds peak_bytes rows_per_second efficiency",
        ),
    ):
        assert set(keys.split()) <= set(part)
    assert json.loads(Path("plan.json").read_text())["layout"] == plan["layout"]
    assert "<html" in Path("plan.html").read_text()


HOSTS = "--hosts 2 --host-rank 0 --rendezvous 127.0.0.1:29400"


@pytest.mark.parametrize(
    "line",
    [
        f"run --devices 2 --layout dp=2 --max-restarts 1 {HOSTS} missing.py --lr 1",
        "plan --devices 2 --output plan.json missing.py --lr 1",
        "verify --devices 2 --layout dp=2 --precision fp16 --rows 2 missing.py --lr 1",
        "compare --devices 2 --top 2 --steps 3 -o plan.json missing.py --lr 1",
        "compare --output plan.json missing.py",
        f"probe --devices 2 {HOSTS} -o missing/cluster.toml",
        "probe --output missing/cluster.toml",
    ],
)
def test_the_flags_of_the_commands_that_start_ranks(command, line):
    """Each gets past its flags, as far as the path that is missing. tests/cli runs these commands in full."""
    status, _, err = command(line)
    assert (status, "missing" in err, "Usage:" in err) == (2, True, False), err


@pytest.mark.parametrize(
    ("flag", "text"), [("--version", "shardwise 0."), ("-h", "probe"), ("--help", "probe")]
)
def test_the_flags_that_need_no_command(command, flag, text):
    status, out, _ = command(flag)
    assert (status, text in out) == (0, True)
