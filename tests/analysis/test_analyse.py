"""An analysis returns its findings, and leaves the workload and the process as they were."""

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from shardwise.analysis.analyse import analyse
from shardwise.model.workload import Workload
from tests.awkward import AWKWARD
from tests.parity import check_parity


def workload_of(model, loss, example, precision="fp32"):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return Workload.of(model, optimizer, loss, example, device=torch.device("cpu"), precision=precision)


def squares(model, x):
    return model(x).float().square().mean()


@pytest.mark.parametrize(
    ("wrap", "lookup"), [(lambda table: table, True), (weight_norm, False), (spectral_norm, False)]
)
def test_an_embedding_is_a_lookup_only_if_nothing_else_reads_its_table(wrap, lookup):
    model = nn.Sequential(wrap(nn.Embedding(9, 4)), nn.Linear(4, 9))
    if lookup:
        model[1].weight = model[0].weight
    calls = analyse(workload_of(model, squares, torch.arange(8).view(4, 2)), values=False).structure.calls
    assert [call.lookup for call in calls] == [lookup, False]


def test_fsdp_gathers_a_parametrized_embedding_for_backward(ranks):
    ranks(2, lambda: check_parity(AWKWARD["ParametrizedEmbedding"], "fsdp=2,reshard=1") and None)


def test_a_loss_that_takes_gradients_is_merged_in_the_findings_alone():
    def penalty(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean()

    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    workload = workload_of(model, penalty, torch.linspace(-1, 1, 16).view(4, 4))
    analysis = analyse(workload, values=True)
    assert list(workload.units) == ["0", "2"]
    assert list(analysis.applied_to(workload).units) == ["Sequential"]
    assert [call.unit for call in analysis.structure.calls] == ["Sequential"]


def patchable_state(model):
    hooks = nn.modules.module
    return [
        dict(vars(torch.utils.checkpoint)),
        dict(vars(torch.autograd.function._SingleLevelFunction)),
        (torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32),
        (len(hooks._global_forward_hooks), len(hooks._global_forward_pre_hooks)),
        (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        torch.get_rng_state().tolist(),
        [(set(vars(module)), len(module._forward_pre_hooks)) for module in model.modules()],
        [(parameter.data_ptr(), parameter.dtype) for parameter in model.parameters()],
    ]


@pytest.mark.parametrize("interrupted_run", [1, 2], ids=["in the trace", "in the check of slices"])
def test_no_patch_outlives_an_interrupted_analysis(interrupted_run):
    runs = []

    def loss(model, x):
        runs.append(patchable_state(model))
        if len(runs) == interrupted_run:
            raise KeyboardInterrupt
        return squares(model, x)

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    workload = workload_of(model, loss, torch.ones(4, 4), "bf16-master")
    before = patchable_state(model)
    with pytest.raises(KeyboardInterrupt):
        analyse(workload, values=True)
    assert runs[-1] != before
    assert patchable_state(model) == before
