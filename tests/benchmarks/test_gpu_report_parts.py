"""What of the GPU report needs no GPU: that its checks can fail, its full-size models, and its wheels."""

import sys
import time
import zipfile

import pytest
import torch

from shardwise.spec.precision import POLICIES


@pytest.mark.parametrize("precision", POLICIES)
def test_parity_catches_an_update_that_is_a_quarter_short_or_not_finite(benchmark_module, precision):
    parity = benchmark_module("gpu_report.parity")
    model, batches = parity.starting_point(small=True)
    start, policy = model.state_dict(), parity.POLICIES[precision]
    expected = parity.plain_weights(model, batches, policy, torch.device("cpu"))
    assert max(parity.update_errors(expected, expected, start).values()) == 0
    name = "model.layers.0.mlp.down_proj.weight"
    for wrong in (start[name].lerp(expected[name].float(), 0.75), expected[name] * torch.nan):
        assert parity.update_errors(expected | {name: wrong}, expected, start)[name] > policy.tolerance


def test_one_wrong_case_fails_the_page(benchmark_module):
    plan, writer = benchmark_module("gpu_report.sections"), benchmark_module("gpu_report.page")
    machine = plan.Machine(("A GPU (80 GiB)",), False, "torch")
    sections = plan.sections_for(machine, small=False, only=["parity"])
    cases = [task for section in sections for task in section.tasks if task.kind == "parity"]
    assert len(cases) == 8 * len(POLICIES)
    for task in cases:
        task.result = {"error": 1e-6, "tolerance": 1e-4, "parameter": "head.weight"}
    assert writer.parity_holds(sections)
    cases[-1].result["error"] = 0.5
    assert not writer.parity_holds(sections)
    page = writer.page(machine, sections, False, 1)
    assert all(text in page for text in ("Parity FAILS", "5.0e-01 in head.weight"))


@pytest.mark.parametrize(
    ("name", "millions"), [("Llama 1B", 1236), ("BERT base", 109), ("ViT-B/16", 87), ("ResNet-50", 26)]
)
def test_the_full_size_models_have_their_published_sizes(benchmark_module, name, millions):
    job = benchmark_module("gpu_report.models").JOBS[name](small=False)
    assert (
        round(sum(weight.numel() for weight in job.model(torch.device("meta")).parameters()) / 1e6)
        == millions
    )
    assert [job.rows_for(gib * 2**30) for gib in (79, 39, 22)] == [job.full_rows // n for n in (1, 2, 4)]


def test_a_missing_package_is_named_and_comes_from_the_wheels(benchmark_module, tmp_path):
    dependencies = benchmark_module("gpu_report.dependencies")
    wheels, target = tmp_path / "wheels", tmp_path / "packages"
    missing = dependencies.unmet(["torch>=2.11", "made-up>=1"])
    assert missing == ["made-up>=1"]
    with pytest.raises(dependencies.CannotStartError, match=r"(?s)lacks made-up>=1.*pip download"):
        dependencies.install(missing, wheels, target)
    wheels.mkdir()
    with zipfile.ZipFile(wheels / "made_up-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("made_up.py", "")
        wheel.writestr(
            "made_up-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: made-up\nVersion: 1.0\n"
        )
        wheel.writestr("made_up-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("made_up-1.0.dist-info/RECORD", "")
    dependencies.install(missing, wheels, target)
    assert (target / "made_up.py").exists()


STAND_IN_RANK = """
import json, os, pathlib, sys, time
for line in sys.stdin:
    request = json.loads(line)
    folder, fault = pathlib.Path(request["folder"]), request["arguments"]["fault"]
    if fault == "hangs":
        time.sleep(600)
    if fault == "dies":
        os._exit(3)
    (folder / "draft").write_text("planted" if fault else "{}")
    (folder / "draft").rename(folder / ("error-0" if fault else "result-0"))
"""


def test_a_task_that_hangs_dies_or_raises_is_named_and_costs_no_other(benchmark_module, tmp_path):
    plan, runner = benchmark_module("gpu_report.sections"), benchmark_module("gpu_report.runner")
    tasks = [plan.Task("parity", "", {"fault": fault}) for fault in ("hangs", "dies", "raises", None)]
    late = plan.Task("parity", "", {"fault": None})
    sections = [plan.Section(1, 0, [late]), plan.Section(1, 1, tasks, task_seconds=2)]
    machine, command = plan.Machine(("A GPU",), False, ""), [sys.executable, "-Sc", STAND_IN_RANK]
    with runner.Runner(machine, tmp_path, tmp_path / "log", command) as ranks:
        list(ranks.run(sections, time.monotonic() + 60))
    failures = ["out of time", "rank 0 ended with status 3. See log", "planted", None]
    assert [task.failure for task in tasks] == failures
    assert tasks[-1].result == late.result == {}
