"""`EachModel`: a task on the first training call of each model that a script parallelizes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from shardwise.analysis.analyse import ConstantLoss
from shardwise.distributed.ranks import is_main
from shardwise.launch.failures import show_note
from shardwise.model.entry import TrainsItself
from shardwise.setup.arguments import TrainerArguments
from shardwise.tools.loop_task import MOST_WAITED_STEPS, LoopTask, no_model_error


class ModelResult(NamedTuple):
    number: int
    """From 1, by the script's calls of `parallelize`."""
    value: Any


class EachModel(LoopTask):
    """To reach a later model, the script runs on with plain ones. `only` is the number of a single model."""

    def __init__(self, task: Callable[[TrainerArguments], Iterator[Any]], only: int | None = None) -> None:
        super().__init__()
        self._task, self._only = task, only
        self._values: dict[int, Any] = {}
        self._why = "the script made no training call of it"

    def _should_plan(self, arguments: TrainerArguments) -> bool:
        number = self.number_of(arguments.model)
        if number not in self._values and self._only in (None, number):
            try:
                (self._values[number],) = self._task(arguments)
            except (ConstantLoss, TrainsItself):  # Another call of this model may train it.
                raise
            except Exception as error:
                self.finish(error)
        if self._only in self._values or not self._waited_for():
            self.finish()
        return False

    def _after_step(self, optimizer: Optimizer) -> None:
        if self.steps >= MOST_WAITED_STEPS:
            self.finish()

    def _can_do_without(self, error: BaseException) -> bool:
        first_line = str(error).partition("\n")[0]
        self._why = f"with plain models, the script fails before it ({type(error).__name__}: {first_line})"
        return bool(self._values)

    def _results(self) -> list[Any]:
        if not self._values:
            trained = [self.number_of(each) for each in self.models if self._is_trained(each)]
            raise no_model_error(self._only or 1, [each for each in trained if each != self._only])
        for model in self._waited_for() if is_main() else ():
            show_note(f"model {self.number_of(model)}, {type(model).__name__}, is left out: {self._why}")
        return [ModelResult(*each) for each in sorted(self._values.items())]

    def _waited_for(self) -> list[nn.Module]:
        waiting = [each for each in self.models if self.number_of(each) not in self._values]
        if self._only is not None:
            return [each for each in waiting if self.number_of(each) == self._only]
        return list(filter(self._is_trained, waiting))

    def _is_trained(self, model: nn.Module) -> bool:
        return any(map(self.is_optimized, model.parameters()))
