"""What each rank of `two_hosts.py` runs."""

import json
import sys
from copy import deepcopy

import torch
from workloads import transformer

import shardwise
from shardwise.distributed.world import world
from shardwise.spec.layout import DEGREES
from shardwise.spec.mesh import Mesh

workload = transformer()
model, batch = workload.model, workload.batches[0]
plain = deepcopy(model)
trainer = shardwise.Trainer(model, torch.optim.SGD(model.parameters()), workload.loss, batch)
gradients = trainer.gradients(batch)
trainer.step(batch)
print("training", flush=True)
while "--forever" in sys.argv:
    trainer.step(batch)

if shardwise.is_main():
    workload.loss(plain, batch).backward()
    typical = torch.cat([weight.grad.flatten() for weight in plain.parameters()]).square().mean().sqrt()
    error = max(
        float((weight.grad - gradients[name]).square().mean().sqrt() / typical)
        for name, weight in plain.named_parameters()
    )
    mesh, hosts = Mesh(trainer.plan.layout, trainer.plan.axes), world().hosts
    crossing = [
        axis for axis in DEGREES if any(len({hosts[x] for x in ranks}) > 1 for ranks in mesh.groups(axis))
    ]
    print(json.dumps({"layout": str(trainer.plan.layout), "crossing": crossing, "error": error}))
