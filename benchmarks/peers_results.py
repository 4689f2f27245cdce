"""The file that holds a race's times and losses. Later runs add to it, and replace what they repeat."""

import json
from pathlib import Path
from typing import Any

from shardwise.spec.files import write_atomically

VERSION = 2


def load(path: Path) -> dict[str, Any]:
    """`cells[link][workload][contender]` is a record of `race`. `planning[workload]` is cold, then cached."""
    if not path.exists():
        return {"version": VERSION, "setting": None, "cells": {}, "planning": {}}
    try:
        results = json.loads(path.read_text())
    except (OSError, ValueError):
        results = None
    if not isinstance(results, dict) or results.get("version") != VERSION or "cells" not in results:
        raise SystemExit(f"{path} does not hold results of version {VERSION}. Name another file.")
    return results


def add(path: Path, setting: str, link: str, workload: str, records: dict, planning: list | None) -> None:
    results = load(path)
    if results["setting"] not in (None, setting):
        raise SystemExit(f"{path} holds results for {results['setting']}, not {setting}. Name another file.")
    results["setting"] = setting
    results["cells"].setdefault(link, {}).setdefault(workload, {}).update(records)
    if planning:
        results["planning"][workload] = planning
    write_atomically(path, json.dumps(results))
