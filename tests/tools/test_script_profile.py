import torch
from torch import nn

import shardwise
from shardwise.setup.arguments import TrainerArguments
from shardwise.tools.script_profile import profile_script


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
