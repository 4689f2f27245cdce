"""`WholeCopy`: all of a sharded model's parameters on every rank, for calls without gradients."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shardwise.engine.full_model import FullModel
from shardwise.loop.script_parameters import ScriptParameters
from shardwise.model.parameter_writes import writes_noticed
from shardwise.parallel.apply import ParallelModel


class WholeCopy:
    """It is kept from call to call, until the script trains again or writes to a parameter."""

    def __init__(self, model: ParallelModel, script: ScriptParameters) -> None:
        """All ranks build it, and use it alike."""
        self._model, self._script = model, script
        full_model = FullModel("parallelize", model, compute_dtypes=True)
        self.fits = not full_model.shortage_bytes(model.context.all_ranks, beside_activations=True)
        self._copies: dict[str, nn.Parameter] = {}
        self._writes = 0

    @contextmanager
    def in_model(self) -> Iterator[None]:
        script, workload = self._script, self._model.workload
        if not self._copies or self._writes != script.writes(script.by_name):
            self.free()
            dtypes = self._model.parameters.compute_dtypes
            with torch.inference_mode(False), torch.no_grad():
                self._copies = {
                    name: nn.Parameter(x.whole().to(dtypes[name]), x.requires_grad)
                    for name, x in script.by_name.items()
                }
        casts = workload.policy.casts([workload.model])
        with script.replaced_by(self._copies), casts, writes_noticed(self._copies) as written:
            yield
        for name in sorted(written):
            script.by_name[name].cell.store(self._copies[name].data)
        self._writes = script.writes(script.by_name)

    def free(self) -> None:
        self._copies = {}
