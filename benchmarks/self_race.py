"""Races one contender against itself, to show how small a gap this machine can settle. Prints Markdown.

The true ratio is 1. It exits with 1 unless every interval covers 1 and lies within 3% of it. One sound
interval in 20 misses 1.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import peers_results
from links import LINKS, run_over
from peers_contenders import CONTENDERS
from peers_report import Cell, cells_of, table
from race_options import add_effort_options, effort_of
from workloads import WORKLOADS

TARGET = 0.03


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=["cnn"])
    parser.add_argument("--link", choices=LINKS, default="loopback")
    parser.add_argument("--contender", choices=CONTENDERS, default="dp=2", metavar="NAME")
    parser.add_argument("--results", type=Path, metavar="F", help="keep every time in this file")
    add_effort_options(parser)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        path = options.results or Path(folder, "results.json")
        if path.exists():
            parser.error(f"{path} exists. Name a new file.")
        request = {
            "link": options.link,
            "workloads": options.workload,
            "contenders": dict.fromkeys("AB", options.contender),
            "effort": effort_of(options),
            "path": str(path),
        }
        run_over(options.link, Path(__file__).with_name("peers_ranks.py"), request, folder)
        cells = cells_of(peers_results.load(path))
    if absent := [cell.workload for cell in cells if not cell.has("A", "B")]:
        raise SystemExit(f"{options.contender} cannot run {', '.join(absent)} here. Name another contender.")
    header = [f"`{options.contender}` against itself", "Step", "Repeats", "Rounds", "Ratio", "Within 3%"]
    print(table(header, [_row(cell) for cell in cells]))
    return 0 if all(map(_meets_target, cells)) else 1


def _meets_target(cell: Cell) -> bool:
    ratio = cell.ratio("A", "B")
    return 1 - TARGET <= ratio.low <= 1 <= ratio.high <= 1 + TARGET


def _row(cell: Cell) -> list[str]:
    repeats = cell.records["A"]["step_seconds"]
    counts = str(len(repeats)), str(sum(map(len, repeats)))
    verdict = "yes" if _meets_target(cell) else "**no**"
    return [cell.name, cell.time_text("A"), *counts, cell.ratio("A", "B").text(3), verdict]


if __name__ == "__main__":
    raise SystemExit(main())
