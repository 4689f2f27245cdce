"""Where the ranks' copies of a script differ, and what a layout cannot serve."""

import contextlib
import copy
import gc
import io
import pickle
import warnings
import weakref

import pytest
import torch
from safetensors.torch import load, save, save_file
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import shardwise
from shardwise._torch_compat import is_active
from shardwise.distributed.world import world
from shardwise.errors import InputError, LayoutError, RankError
from shardwise.loop.module import runtime_of
from shardwise.model.unoptimized import live_objects
from shardwise.whole_batch.rows import Rows
from tests.awkward import CLASSES, WIDTH
from tests.beside_plain import Network, Residual
from tests.loop.beside_plain import DP, FSDP, KEPT, PP, TP, TWICE, Run, check_script, parallel_run
from tests.loop.test_idioms import class_loss, features_from_a_hook, train
from tests.loop.test_scripts import sgd


def _shuffled(run):
    model = run(Network())
    optimizer = sgd(model)
    for x in DataLoader(torch.eye(WIDTH), batch_size=6, shuffle=True):
        train(run, model, optimizer, lambda run, model, x=x: model(x.to(run.device)).square().mean(), steps=1)
        if shardwise.is_main() and len(run.logged) == 1:
            torch.rand(3)
    return run.logged


def _with_other_seeds(layout):
    with parallel_run(layout) as run:
        torch.manual_seed(world().rank)
        return _shuffled(run)


@pytest.mark.parametrize("layout", [DP, "single"])
def test_every_rank_takes_rank_0s_weights_and_random_numbers(ranks, layout):
    torch.manual_seed(0)
    expected = pytest.approx(_shuffled(Run()), rel=1e-4)
    assert ranks(2, _with_other_seeds, layout) == [expected, expected]


def _with_dropout(layout):
    with parallel_run(layout) as run:
        model, x = run(nn.Sequential(Residual(), nn.Dropout(), Residual())), run.randn(1, WIDTH).expand(8, -1)
        model[1].p = 0.0
        model(x)
        model[1].p = 0.5
        torch.manual_seed(1)
        one, other = model(x), model(x)
        torch.manual_seed(1)
        assert torch.equal(model(x), one)
        assert len(torch.cat([one, other]).unique(dim=0)) == 16
        return one.tolist()


@pytest.mark.parametrize("layout", [DP, TWICE])
def test_dropout_differs_between_rows_and_calls_and_follows_the_scripts_seed(ranks, layout):
    first, second = ranks(2, _with_dropout, layout)
    assert first == second


def _gradient_of_the_forward_that_ran(layout):
    with parallel_run(layout) as run:
        model = run(
            nn.Sequential(*(x for _ in range(2) for x in (nn.Linear(4, 4, bias=False), nn.Dropout())))
        )
        (loss := model(run.randn(8, 4)).sum()).backward()
        for weight in model.parameters():  # The loss is linear in each.
            assert (weight * weight.grad).sum().item() == pytest.approx(loss.item(), rel=1e-4)


def test_a_second_forward_has_the_first_ones_dropout(ranks):
    ranks(2, _gradient_of_the_forward_that_ran, TWICE)


class _Products(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.rows += len(result) if func is torch.ops.aten.addmm.default else 0
        return result


def _work(model, x):
    model(x)  # A new kind of call is analysed first.
    with _Products() as products:
        model(x)
    return products.rows


def _rows_computed(layout):
    with parallel_run(layout) as run:
        model, x = run(Network()), run.randn(8, WIDTH)
        model(x).sum().backward()
        counts = _work(model, x), torch.no_grad()(_work)(model, x)
    return [count / _work(model.module, x) for count in counts]


@pytest.mark.parametrize("layout", [DP, FSDP])
def test_each_replica_does_half_the_work_in_training_and_in_evaluation(ranks, layout):
    assert ranks(2, _rows_computed, layout) == [[0.5, 0.5]] * 2


def _large_outputs(layout):
    with parallel_run(layout) as run:
        model = run(nn.Sequential(Residual(), Residual(), nn.Linear(WIDTH, 4096)))
        logits = model(run.randn(4, 8, WIDTH))
        functional.cross_entropy(logits[:, :-1].reshape(-1, 4096), run.randint(4096, 28)).backward()
        assert logits.shape == (4, 8, 4096)
        assert isinstance(logits, Rows)
        assert not logits.is_gathered
        return len(logits.local), logits.tolist()


@pytest.mark.parametrize(("layout", "held"), [(DP, (2, 2)), (PP, (0, 4)), (KEPT, (0, 4))])
def test_large_outputs_stay_where_they_are_until_the_script_reads_them(ranks, layout, held):
    rows, values = zip(*ranks(2, _large_outputs, layout), strict=True)
    assert rows == held
    assert values[0] == values[1]


def _on_rank_0_alone(layout):
    with parallel_run(layout) as run:
        model = run(Network())
        train(run, model, optimizer := sgd(model), steps=1)
        outputs, states = model(run.randn(6, WIDTH)), (model.state_dict(), optimizer.state_dict())
        file, part = io.BytesIO(), model.blocks.state_dict()
        if shardwise.is_main():
            torch.save((*states, outputs.argmax(1)), file)
            assert torch.equal(load(save(states[0]))["head.weight"], states[0]["head.weight"].cpu())
            torch.save(part, io.BytesIO())
            assert repr(model.head.weight)
    if shardwise.is_main():
        file.seek(0)
        weights, state, _ = torch.load(file)
        assert all(torch.equal(weights[name].cpu(), x) for name, x in run.ends[0].items())
        assert torch.equal(
            state["state"][0]["momentum_buffer"].cpu(),
            optimizer.state[model.stem.weight]["momentum_buffer"].cpu(),
        )


@pytest.mark.parametrize("layout", [FSDP, PP])
def test_one_rank_can_log_outputs_and_save_a_state_dict(ranks, layout):
    ranks(2, _on_rank_0_alone, layout)


def _copies(layout):
    with parallel_run(layout) as run:
        model, x = run(Network()), run.randn(6, WIDTH)
        train(run, model, sgd(model), steps=1)
        assert isinstance(model, Network)
        assert type(model.module) is Network
        assert model.state_dict().keys() == Network().state_dict().keys()
        expected = model(x)
        for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)).to(run.device)):
            assert type(each) is Network
            assert {type(parameter) for parameter in each.parameters()} == {nn.Parameter}
            torch.testing.assert_close(each(x), expected)


@pytest.mark.parametrize("layout", [DP, TP])
def test_a_copy_or_a_pickle_is_the_plain_model(ranks, layout):
    ranks(2, _copies, layout)


def _from_empty_weights(layout, folder, building):
    def script(run):
        model = Network()
        if run.layout:
            path = folder / "model.safetensors"
            if shardwise.is_main():
                save_file(model.state_dict(), path)
            run.starts.append(model.state_dict())
            with torch.random.fork_rng([]), building():
                model = Network()
            run.models.append(
                model := shardwise.parallelize(model, layout=layout, init_from=path).to(run.device)
            )
        else:
            model = run(model)
        train(run, model, sgd(model))

    check_script(script, layout)


@pytest.mark.parametrize("layout", [DP, FSDP])
def test_a_model_can_start_without_its_weights(ranks, layout, tmp_path):
    ranks(2, _from_empty_weights, layout, tmp_path, shardwise.empty_weights)


def test_init_from_replaces_the_weights_that_a_model_has(ranks, tmp_path):
    ranks(2, _from_empty_weights, DP, tmp_path, contextlib.nullcontext)


def _what_outlives_a_call(layout):
    with parallel_run(layout, lazily=True) as run:
        model = run(Network())
        class_loss(run, model).backward()
        gc.collect()
        gc.disable()
        try:
            before = len(live_objects(torch.Tensor))
            for _ in range(3):
                class_loss(run, model).backward()
                class_loss(run, model)
            return len(live_objects(torch.Tensor)) - before
        finally:
            gc.enable()


@pytest.mark.parametrize("layout", [DP, FSDP, KEPT, TWICE])
def test_no_tensor_of_a_call_waits_for_the_garbage_collector(ranks, layout):
    assert ranks(2, _what_outlives_a_call, layout) == [0, 0]


def _is_freed(layout):
    run = Run(layout)
    model = run(Network())
    train(run, model, sgd(model), steps=1)
    parameter, runtime = weakref.ref(model.stem.weight), weakref.ref(runtime_of(model))
    del run, model
    for _ in range(2):  # The first runs finalizers.
        gc.collect()
    return parameter() is None and runtime() is None


@pytest.mark.parametrize("layout", [DP, FSDP])
def test_a_model_that_the_script_drops_is_freed(ranks, layout):
    assert ranks(2, _is_freed, layout) == [True, True]


def _planned_rows():
    with parallel_run("auto") as run:
        model = run(Network())
        model(run.randn(1, WIDTH))
        class_loss(run, model, 16).backward()
        return runtime_of(model)._started.job.workload.example_rows


def test_a_check_of_shapes_does_not_settle_the_plan(ranks):
    assert ranks(2, _planned_rows) == [16, 16]


def _compiled_by_the_script(run):
    model = run(Network())
    with (
        pytest.warns(shardwise.ShardwiseWarning, match="compile=True")
        if run.layout
        else contextlib.nullcontext()
    ):
        train(run, torch.compile(model, backend="eager"), sgd(model))


@pytest.mark.corner
def test_a_scripts_own_compile_is_left_out_with_a_warning(ranks):
    ranks(2, check_script, _compiled_by_the_script, DP)


class _Untraceable(Network):
    def forward(self, x):
        if is_active(TorchDispatchMode):
            raise NotImplementedError("A kernel that needs plain tensors")
        return super().forward(x)


def _with_an_untraceable_model(run):
    model = run(_Untraceable())
    with warnings.catch_warnings(record=True, action="always") as found:
        train(run, model, sgd(model))
    assert any("could not be planned" in str(x.message) for x in found) == bool(
        run.layout and shardwise.is_main()
    )


def test_auto_trains_a_model_that_cannot_be_planned(ranks):
    assert ranks(2, check_script, _with_an_untraceable_model, "auto") == [[None], [None]]


def _script(layout, script):
    with parallel_run(layout, lazily=True) as run:
        script(run, run(Network()))


def _own_batches(run, model):
    model(run.randn(6, WIDTH) + world().rank)


def _a_read_on_one_rank(run, model):
    outputs = model(run.randn(6, WIDTH))
    outputs.tolist() if shardwise.is_main() else model(run.randn(6, WIDTH))


def _a_new_head(run, model):
    class_loss(run, model).backward()
    model.head = nn.Linear(WIDTH, CLASSES)
    class_loss(run, model)


def _a_step_before_backward(run, model):
    loss = class_loss(run, model)
    model.stem.weight.data.mul_(2)
    loss.backward()


def _another_mode_before_backward(run, model):
    loss = class_loss(run, model)
    model.eval()
    loss.backward()


def _a_buffer_written_before_backward(run, model):
    model.register_buffer("centre", torch.zeros(3, device=run.device))
    loss = class_loss(run, model)
    model.centre += 1
    loss.backward()


def _another_dtype(run, model):
    class_loss(run, model).backward()
    model.double()


def _twice(run, model):
    shardwise.parallelize(model.blocks[0])


@pytest.mark.parametrize(
    ("layout", "script", "error", "words"),
    [
        (DP, _own_batches, InputError, "different batches"),
        (DP, _a_read_on_one_rank, RankError, "out of step: rank 0 called an operation on the whole batch's"),
        (DP, _a_new_head, InputError, "head was added, replaced or removed"),
        (DP, _twice, InputError, "parallelized already"),
        (FSDP, _a_step_before_backward, LayoutError, "parameters were changed in between"),
        (TWICE, _another_mode_before_backward, LayoutError, "needs a second forward"),
        (TWICE, _a_buffer_written_before_backward, LayoutError, "needs a second forward"),
        (FSDP, _another_dtype, LayoutError, "dtype and device cannot change"),
    ],
)
def test_refusals(ranks, layout, script, error, words):
    with pytest.raises(error, match=words):
        ranks(2, _script, layout, script)
    ranks.discard(2)


def _own_targets_on_each_rank():
    with parallel_run(DP) as run:
        (run(Network())(run.randn(6, WIDTH)) * (1 + world().rank)).sum().backward()


def test_ranks_whose_losses_differ_are_refused(ranks):
    with pytest.raises(InputError, match="computed different losses"):
        ranks(2, _own_targets_on_each_rank)
    ranks.discard(2)


@pytest.mark.parametrize(("layout", "words"), [(FSDP, "did not return"), (PP, "keeps a tensor")])
def test_a_gradient_through_a_hooks_tensor_is_refused_where_it_would_be_lost(ranks, layout, words):
    with pytest.raises(LayoutError, match=words):
        ranks(2, check_script, features_from_a_hook, layout)
    ranks.discard(2)


class _KeepsItsFeatures(Network):
    def forward(self, x):
        self.kept = self.features(x)
        return self.head(self.kept)


def _with_kept_features(run):
    model = run(_KeepsItsFeatures())
    train(run, model, sgd(model), lambda *given: class_loss(*given) + model.kept.std(0).mean())


def test_auto_prefers_a_layout_that_serves_what_the_model_keeps(ranks):
    ((layout,), _) = ranks(2, check_script, _with_kept_features, "auto")
    assert str(layout) in ("single", "dp=2")


@pytest.mark.parametrize(
    "options",
    [{"precision": "fp8"}, {"layout": "dq=2"}, {"timeout": 0}, {"optimizer": "adam"}, {"memory_limit": "x"}],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(InputError):
        shardwise.parallelize(Network(), **options)
