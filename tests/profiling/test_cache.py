import pytest
import torch

from tests.profiling import jobs
from tests.profiling.jobs import arguments, case_of, measure


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    return tmp_path


@pytest.fixture(autouse=True)
def clock():
    with jobs.virtual_clock() as virtual:
        yield virtual


def profile(build=jobs.Stack, rows=4, **options):
    return measure(*arguments(case_of(build), rows), **{"cache": True} | options)[0]


def entries(folder):
    return list(folder.rglob("*.jsonl"))


def test_a_second_profile_is_the_first_read_back():
    assert profile() == profile()


def test_counts_and_times_share_an_entry(folder):
    counted, timed = profile(timed=False), profile()
    assert timed.timings is not None
    assert (profile(timed=False), profile()) == (counted, timed)
    assert len(entries(folder)) == 1


def test_another_cache_folder_shares_nothing(folder):
    assert profile(cache=False).timings != profile(cache=False).timings
    assert not entries(folder)


def test_whatever_changes_the_cost_gets_its_own_entry(folder):
    model, optimizer, loss, batch = arguments(case_of(jobs.Stack))
    variants = [
        profile,
        lambda: profile(rows=6),
        lambda: profile(precision="bf16"),
        lambda: profile(jobs.CalledTwice),
        lambda: profile(limit=2**20),
        lambda: measure(model, optimizer, lambda *given: loss(*given).sqrt(), batch, cache=True),
        lambda: measure(model, torch.optim.SGD(model.parameters()), loss, batch, cache=True),
        lambda: measure(model, torch.optim.SGD(model.parameters(), momentum=0.9), loss, batch, cache=True),
    ]
    for variant in variants:
        variant()
    assert len(entries(folder)) == len(variants)


def test_the_learning_rate_does_not_matter():
    model, optimizer, loss, batch = arguments(case_of(jobs.Stack))
    optimizer.param_groups[0]["lr"] = 0.0
    assert measure(model, optimizer, loss, batch, cache=True)[0] == profile()


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: b"\xff\x00" + content,
        lambda content: content.replace(b'"version": ', b'"version": 9'),
        lambda content: content.replace(b"AdamW", b"AdamX"),
    ],
)
def test_a_damaged_entry_is_measured_again_and_replaced(folder, damage):
    first = profile()
    [entry] = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    second = profile()
    assert second.timings != first.timings
    assert (second.segments, second.optimizer) == (first.segments, first.optimizer)
    assert profile() == second


def test_a_folder_that_cannot_be_made_only_costs_time(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("SHARDWISE_CACHE", str(folder / "file"))
    assert profile().timings != profile().timings


def test_times_from_a_busier_moment_are_dropped(clock):
    def delayed():
        model = jobs.Stack()
        model.register_forward_pre_hook(lambda *_: clock.sleep(0.1))
        return model

    assert profile(delayed, rows=1).timings != profile(rows=1).timings
