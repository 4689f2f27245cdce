"""Fits the cost model's constants to half of the published runs' models, and prints them.

python benchmarks/published_runs_fit.py FOLDER
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from published_runs_data import Run, fitted_models, read_runs

from shardwise.planning.cost import constants

BOUNDS = {
    "MATMUL_EFFICIENCY": (0.5, 1.0),
    "ATTENTION_EFFICIENCY": (0.2, 1.0),
    "MEMORY_EFFICIENCY": (0.5, 0.93),
    "KERNEL_SECONDS": (2e-6, 20e-6),
    "LAUNCH_SECONDS": (5e-6, 100e-6),
}
"""What the hardware allows."""
ROUNDS = 5
_NUDGE = 0.05
_SMALL_ERROR = 0.05


def fit(runs: list[Run]) -> dict[str, float]:
    """Least absolute error in the logarithm of the step's time, by reweighted Gauss-Newton steps.

    vtrain.csv as a whole weighs as much as the other files together.
    """
    sizes = Counter(run.file == "vtrain" for run in runs)
    importance = np.array([1 / sizes[run.file == "vtrain"] for run in runs])
    measured = np.log([run.step_seconds for run in runs])
    lowest, highest = np.log(list(BOUNDS.values())).T

    def errors(logs: np.ndarray) -> np.ndarray:
        vars(constants).update(zip(BOUNDS, np.exp(logs).tolist(), strict=True))
        return np.log([run.plan().step_seconds for run in runs]) - measured

    logs = np.log([getattr(constants, name) for name in BOUNDS])
    for _ in range(ROUNDS):
        now = errors(logs)
        slopes = np.array([now - errors(logs - nudge) for nudge in _NUDGE * np.eye(len(logs))]).T / _NUDGE
        weights = np.sqrt(importance / np.maximum(abs(now), _SMALL_ERROR))
        logs += _bounded_step(slopes * weights[:, None], -now * weights, lowest - logs, highest - logs)
    return dict(zip(BOUNDS, np.exp(logs).tolist(), strict=True))


def _bounded_step(slopes: np.ndarray, wanted: np.ndarray, lowest: np.ndarray, highest: np.ndarray):
    """Least squares within bounds, one coordinate at a time."""
    step = np.zeros(len(lowest))
    for _ in range(200):
        for index, column in enumerate(slopes.T):
            best = step[index] + column @ (wanted - slopes @ step) / (column @ column)
            step[index] = np.clip(best, lowest[index], highest[index])
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    runs, _ = read_runs(parser.parse_args().folder)
    models = fitted_models(runs)
    # Many of ultrascale.csv's runs are several times slower than their neighbours, for no stated reason.
    for name, value in fit([run for run in runs if run.model in models and run.file != "ultrascale"]).items():
        print(f"{name} = {value:.3g}")


if __name__ == "__main__":
    main()
