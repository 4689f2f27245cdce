"""Trains every test architecture under each axis, compares it with one process, and writes the table.

    python benchmarks/support_table.py [NAME ...]

With no names, it rewrites the table in docs/models.md. Exit status 1 if any cell is wrong or crashes.
"""

import argparse
import os
import re
import sys
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ["OMP_NUM_THREADS"] = "1"

from peers_report import table  # noqa: E402

from shardwise.errors import LayoutError  # noqa: E402
from tests.architectures import ARCHITECTURES, WHOLE_BATCH  # noqa: E402
from tests.parity import check_parity  # noqa: E402
from tests.rank_pool import Ranks  # noqa: E402
from tests.tensor_models import splits_of  # noqa: E402

CASES = ARCHITECTURES | WHOLE_BATCH
LAYOUTS = {"dp": "dp=2", "fsdp": "fsdp=2", "pp": "pp=2,microbatches=3", "tp": "tp=2"}
SAME, WRONG = "same result", "**wrong**"
_TABLE = re.compile(r"^\| Architecture \|.*?\n(?!\|)", re.MULTILINE | re.DOTALL)
_ATTENTION = ("scaled_dot_product", "softmax")


def cell(name: str, axis: str, layout: str) -> str:
    try:
        check_parity(CASES[name], layout)
    except LayoutError as error:
        if "microbatches" in layout:
            return cell(name, axis, layout.partition(",")[0]).replace(SAME, f"{SAME}, on whole batches")
        return "refused, because " + str(error).partition("cannot run: ")[2].partition(". ")[0]
    return SAME + (f", {unsplit}" if axis == "tp" and (unsplit := what_tp_leaves(name)) else "")


def what_tp_leaves(name: str) -> str | None:
    """A split counts in full only if every rank runs its own share of the attention and of the MLP."""
    case = CASES[name]()
    tp_plan = splits_of(case, 2)
    local = [pair for pair in tp_plan.pairs if pair.local and pair.rowwise]
    operators = (operator or "" for _, operator in tp_plan.divided_operators)
    has_attention = bool(tp_plan.attentions) or any(word in each for each in operators for word in _ATTENTION)
    kinds = {re.sub(r"\d+", "", pair.rowwise[0].layer) for pair in local}
    has_mlp = bool(tp_plan.experts) or len(kinds) + bool(tp_plan.attentions) > has_attention
    if has_attention and has_mlp:
        return None
    if any(pair.rowwise and not pair.local for pair in tp_plan.pairs):
        return "but each rank repeats the work between some split matrices"
    return "with no MLP to split" if has_attention else "with no attention to split"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    names, ranks, rows = parser.parse_args().names, Ranks(), []
    if unknown := set(names) - set(CASES):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(CASES)}")
    for name in names or CASES:
        rows.append(row := [name])
        for axis, layout in LAYOUTS.items():
            try:
                row.append(ranks(2, cell, name, axis, layout)[0])
            except Exception:
                traceback.print_exc()
                row.append(WRONG)
        print(" | ".join(row), flush=True)
    ranks.close()
    if not names:
        page = ROOT / "docs" / "models.md"
        text = table(["Architecture", *(f"`{axis}`" for axis in LAYOUTS)], rows) + "\n"
        page.write_text(_TABLE.sub(lambda _: text, page.read_text()))
    return int(any(WRONG in row for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
