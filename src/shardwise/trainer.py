"""The Trainer: it plans a layout for a model, and trains the model that way."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from traceback import clear_frames
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.checkpoint.export import export_weights
from shardwise.data.loader import Loader, Share
from shardwise.data.loader_position import PositionTracker
from shardwise.distributed.errors import RemoteTraceback
from shardwise.engine.engine import Engine
from shardwise.engine.full_model import FullModel
from shardwise.engine.inference import Inference
from shardwise.engine.result import StepResult
from shardwise.engine.step import Stepper
from shardwise.errors import InputError, NoFitError, RankError
from shardwise.model.out_of_memory import is_out_of_memory
from shardwise.model.workload import Count, Loss
from shardwise.setup.arguments import TrainerArguments
from shardwise.setup.start import start
from shardwise.spec.plan import Plan
from shardwise.spec.precision import Precision

if TYPE_CHECKING:
    from shardwise.checkpoint.state import TrainingState

takeover: ContextVar[Callable[[TrainerArguments], None] | None] = ContextVar("takeover", default=None)
"""Set by a command that runs a script only up to its first `Trainer(...)`."""

Path = str | os.PathLike[str]


class Trainer:
    """Trains an unmodified model on all ranks, with the result of one device. Every rank makes every call.

    Args:
        model: Any module. The trainer owns it until `close`. Rank 0's weights are the start.
        optimizer: Built on `model` as usual.
        loss: `loss(model, batch)` gives the scalar loss of any rows of a batch, or `(loss, {name: scalar})`.
            It runs many times, so it must have no side effects.
        example: One global batch of the largest shape in training, or a `Loader`.
        layout: "auto", text such as "fsdp=4,tp=2", a `Plan`, or a plan file's path.
        count: `count(batch)` gives the items that the loss is a mean over, or "rows". Default: as observed.
        scheduler: Saved in checkpoints, and stepped with each update unless `scheduler_step="manual"`.
        clip_norm: The most that the whole model's gradient norm may be.
        precision: "fp32" keeps the model's own types. "bf16" and "fp16" run under autocast. "bf16-master"
            runs on bf16 weights and updates an fp32 copy of them. "bf16-true" does both in bf16.
        compile: Runs each block through `torch.compile`.
        frozen: Other modules that `loss` calls. They are placed, kept in eval mode, and not saved.
        ema: The decay of a moving average of the weights.
        init_from: Safetensors, as a file, a folder or a Hugging Face name, to start the weights from.
        seed: The base of every random draw inside a step. Default: rank 0's `torch.initial_seed()`.
        memory_limit: For each device, in bytes or as "24GiB". Default: what the device has free.
        timeout: How many seconds a rank waits for the others.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss: Loss,
        example: Any,
        *,
        layout: Path | Plan = "auto",
        count: Count = None,
        scheduler: Any = None,
        scheduler_step: Literal["update", "manual"] = "update",
        clip_norm: float | None = None,
        precision: Precision = "fp32",
        compile: bool = False,
        frozen: nn.Module | Sequence[nn.Module] = (),
        ema: float | None = None,
        init_from: Path | None = None,
        seed: int | None = None,
        memory_limit: int | str | None = None,
        timeout: float = 600,
    ) -> None:
        arguments = TrainerArguments(
            *(model, optimizer, loss, example, layout, count, scheduler, scheduler_step, clip_norm),
            *(precision, compile, frozen, ema, init_from, seed, memory_limit, timeout),
        )
        if (take_over := takeover.get()) is not None:
            take_over(arguments)
        self._study, engine = start(arguments)
        self._parts: tuple[Engine, Stepper, Inference] | None = engine, Stepper(engine), Inference(engine)
        self._context, self._progress = engine.context, engine.progress
        self._is_lent = False
        self._failure: BaseException | None = None
        """The last error that ended a call midway."""
        self._positions = PositionTracker()
        if isinstance(example, Loader):
            self._positions.track(example)

    @property
    def plan(self) -> Plan:
        return self._context.plan

    @property
    def steps(self) -> int:
        """Updates so far."""
        return self._progress.steps

    @property
    def replica(self) -> int:
        """Which share of a batch this rank works on."""
        return self._context.replica

    @property
    def replicas(self) -> int:
        return self.plan.layout.replicas

    def step(self, batch: Any, *, local: bool = False) -> StepResult:
        """One update on a global batch. With `local`, the batch is already this replica's share."""
        with self._call("step") as (_, stepper, _):
            return stepper.step(batch, local=local)

    def gradients(self, batch: Any) -> dict[str, Tensor | None]:
        """Each parameter's whole, unclipped gradient on the CPU, or None if it has none. Makes no update."""
        with self._call("gradients") as (_, stepper, _):
            return stepper.gradients(batch)

    def batches(self, loader: Loader) -> Iterator[Share]:
        """One epoch, in which each replica reads only its rows. For `step`, `evaluate` and `predict`."""
        if not isinstance(loader, Loader):
            raise InputError(
                f"batches takes a shardwise.Loader, not a {type(loader).__name__}. Build one on the same "
                "data set, or pass your own loader's batches straight to step."
            )
        with self._call("batches") as (engine, _, _):
            self._positions.track(loader)
            return engine.splitter.shares(loader)

    def evaluate(
        self, batches: Iterable[Any], metrics: Callable[[Any, Any], Any] | None = None
    ) -> dict[str, float]:
        """In eval mode: the loss over all batches, and the means of the dict from `metrics(model, batch)`."""
        if isinstance(batches, Mapping | Tensor) or not isinstance(batches, Iterable):
            raise InputError("evaluate takes several batches, or a Loader. For one batch, pass [batch].")
        batches = self.batches(batches) if isinstance(batches, Loader) else batches
        with self._call("evaluate") as (_, _, inference):
            return inference.evaluate(batches, metrics)

    def predict(self, batch: Any, fn: Callable[[Any, Any], Any]) -> Any:
        """In eval mode: the tensors `fn(model, batch)` for the whole batch, in row order, on the CPU."""
        with self._call("predict") as (_, _, inference):
            return inference.predict(batch, fn)

    @contextmanager
    def gathered(self, ema: bool = False) -> Iterator[Any]:
        """The plain, whole model on this rank, for `generate` or sampling."""
        with ExitStack() as lending:
            with self._call("gathered") as (engine, _, _):
                lending.enter_context(FullModel("gathered", engine, ema=ema).lent())
            lending.callback(setattr, self, "_is_lent", False)
            self._is_lent = True
            yield engine.workload.model

    def state_dict(self, main_only: bool = False) -> dict[str, Any]:
        """A copy of the whole model on the CPU. With `main_only`, the other ranks get an empty dict."""
        with self._call("state_dict") as (engine, _, _):
            return FullModel("state_dict", engine).state_dict(main_only=main_only)

    def export(self, path: Path, *, ema: bool = False) -> None:
        """Writes a folder of safetensors that the plain model, or `from_pretrained`, loads."""
        with self._call("export") as (engine, _, _), engine.ownership.inside():
            tensors = FullModel("export", engine, ema=ema).tensors_on_main()
            export_weights(path, engine.workload.model, tensors, engine.context.world)

    def save(self, path: Path, extra: Any = None) -> None:
        """Writes the whole training state, with rank 0's `extra`. `path` holds the old state or the new."""
        from shardwise.checkpoint.save import save_state  # torch's checkpointing is slow to import.

        with self._call("save") as (engine, _, _), engine.ownership.inside():
            save_state(path, self._training_state("save", engine), engine.context.world, extra)

    def load(self, path: Path) -> Any:
        """Resumes from `save`, under any layout and device count. Returns `extra`."""
        from shardwise.checkpoint.load import load_state

        with self._call("load") as (engine, _, _):
            state = self._training_state("load", engine)
            extra = load_state(path, state, engine.context.world)
            engine.parameters.publish().wait()
        self._positions.load_state_dict(state.progress.pop("positions"))
        self._progress.resume(state.progress)
        return extra

    def close(self, restore: bool = True) -> None:
        """Gives back the plain, trained model and optimizer.

        Without `restore`, nothing is gathered, and weights that this rank does not hold whole are NaN.
        """
        first = self._failure if sys.exception() is self._failure else None
        try:
            self._close(restore)
        except Exception as second:
            if first is None:
                raise
            _note_failed_close(first, second)
        else:
            return
        raise first  # In a `finally`, the second would hide it.

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            try:
                self._close(restore=True)
            except NoFitError as failure:
                if failure is self._failure:  # It ran out midway, and so has lost weights.
                    raise
                self._close(restore=False)
            return
        if self._parts is not None and self._context.device.type == "cuda":
            self._parts[0].is_broken = True  # Freeing an NCCL group waits for the other ranks.
        try:
            self._close(restore=False)  # After an error, the other ranks may never come.
        except Exception as second:
            _note_failed_close(error, second)

    def _close(self, restore: bool) -> None:
        if self._parts is None:
            return
        if restore or self._is_lent:
            with self._call("close") as (engine, _, _):
                FullModel("close", engine).restore()
        else:
            self._parts[0].close()
        self._parts = self._failure = None

    @contextmanager
    def _call(self, name: str) -> Iterator[tuple[Engine, Stepper, Inference]]:
        if self._parts is None:
            raise InputError(f"{name} was called on a closed trainer. Build another.")
        if self._is_lent:
            raise InputError(f"{name} was called inside `with trainer.gathered()`. Call it after that block.")
        if self._parts[0].is_broken:
            raise RankError(f"{name} was called after a step that failed midway. Start the job again.")
        engine, world = self._parts[0], self._context.world
        try:
            with world.watching(name, self._study.arguments.timeout):
                yield self._parts
        except Exception as error:
            if not is_out_of_memory(error):
                self._failure = error if engine.is_broken else self._failure
                raise
            clear_frames(error.__traceback__)  # They hold the activations, and closing needs the room.
            rank = error.__cause__.rank if isinstance(error.__cause__, RemoteTraceback) else world.rank
            self._failure = self._study.out_of_memory(self.plan, rank, name)
            raise self._failure from error

    def _training_state(self, label: str, engine: Engine) -> "TrainingState":
        from shardwise.checkpoint.state import TrainingState

        return TrainingState(
            model=engine.workload.model,
            parameters=engine.parameters.shards(),
            buffers=engine.buffers.shards(label),
            average=engine.updater.average,
            optimizer=engine.workload.optimizer,
            optimized=engine.optimizer.parts,
            group_of=engine.optimizer.group_of,
            scheduler=self._study.arguments.scheduler,
            plan=self.plan,
            progress=asdict(self._progress) | {"positions": self._positions.state_dict()},
        )


def _note_failed_close(first: BaseException, second: Exception) -> None:
    reason = "it ran out of memory" if is_out_of_memory(second.__cause__ or second) else second
    first.add_note(f"After this the trainer could not give the model back: {reason}")
