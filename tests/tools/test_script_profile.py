from dataclasses import replace

import torch
from torch import nn

import shardwise
from shardwise.analysis.analyse import analyse
from shardwise.model.entry import Entry
from shardwise.setup.arguments import TrainerArguments
from shardwise.spec.profile import ByRows
from shardwise.tools.script_profile import profile_script, workload_of


def test_a_plan_for_a_compiled_script_charges_the_16_bit_copies_of_all_weights():
    with shardwise.empty_weights():
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(32)))
    job = model, torch.optim.AdamW(model.parameters()), lambda m, x: m(x).square().mean(), torch.ones(8, 1024)

    def activation_bytes(compile):
        [profiled] = profile_script(TrainerArguments(*job, precision="bf16", compile=compile), measure=False)
        plan = shardwise.plan(profiled.profile, cluster="2xH100", layout="pp=2,microbatches=1,recompute=0")
        return sum(device.activation_bytes for device in plan.memory)

    copy_bytes = 2 * sum(weight.numel() for weight in model.parameters())
    assert activation_bytes(True) - activation_bytes(False) >= 0.9 * copy_bytes


def test_a_counted_profile_knows_that_a_script_takes_the_outputs():
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 100))
    arguments = TrainerArguments(model, torch.optim.AdamW(model.parameters()), Entry(), {0: torch.ones(6, 8)})

    def mixing(**changes):
        [profiled] = profile_script(replace(arguments, **changes), measure=False)
        return profiled.profile.mixing

    counted, followed = mixing(), analyse(workload_of(arguments), values=True).batches.rows.mixing
    assert (counted.where, counted.in_script) == (followed.where, True)
    assert counted.output_bytes == followed.output_bytes == ByRows(per_row=400)
    assert mixing(sync_batch_norm=True).where == "inside"
    assert mixing(loss=lambda model, batch: model(batch[0]).sum()) is None
