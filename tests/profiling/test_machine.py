from dataclasses import replace
from unittest import mock

import pytest

from shardwise.distributed.world import World, world
from shardwise.hardware.cluster_file import write_cluster
from shardwise.hardware.read import read_cluster
from shardwise.profiling import links, machine
from shardwise.profiling.capacity import cgroup_free_bytes
from tests.profiling import jobs


def measure_cluster(*args, **options):
    """Without the link timings that the warm ranks keep from one test to the next."""
    with mock.patch.object(machine, "measure_links", links.measure_links):
        return machine.measure_cluster(*args, **options)


def _measure_for_a_tiny_model(hosts, speeds=None):
    here = World(world().device, world().control, hosts[world().rank])
    profile, _ = jobs.measure(*jobs.arguments(jobs.case_of(jobs.Stack)), world=here)
    return measure_cluster(here, speeds=speeds, profile=profile)


def _curves(link):
    return link.all_reduce, link.all_gather, link.reduce_scatter, link.send


def test_one_device_has_no_links():
    cluster = measure_cluster(World(jobs.CPU))
    assert (cluster.within_host, cluster.between_hosts, cluster.measured) == (None, None, True)
    assert cluster.devices[0].memory_bytes > 0


def test_all_ranks_get_one_cluster_that_a_file_can_hold(ranks, tmp_path):
    first, second = ranks(2, lambda: measure_cluster(world()))
    assert first == second
    assert first.devices[0] == first.devices[1]
    assert first.between_hosts is None
    for curve in _curves(first.within_host):
        assert list(curve.wire_bytes) == sorted(set(curve.wire_bytes))
        assert list(curve.seconds) == sorted(curve.seconds)
    write_cluster(first, tmp_path / "cluster.toml")
    assert len(read_cluster(tmp_path / "cluster.toml").devices) == 2


def test_speeds_reach_the_devices_and_a_tiny_model_times_only_small_messages(ranks):
    cluster = ranks(2, _measure_for_a_tiny_model, "aa", (1.0, 0.5))[0]
    assert [device.speed for device in cluster.devices] == [1.0, 0.5]
    assert all(curve.wire_bytes[-1] <= 2**18 for curve in _curves(cluster.within_host))


def test_links_are_measured_afresh_unless_the_model_was_not_timed(ranks):
    def within_host():
        profile, _ = jobs.measure(*jobs.arguments(jobs.case_of(jobs.Stack)), world=world())
        profiles = (profile, profile, *[replace(profile, timings=None)] * 2)
        return [measure_cluster(world(), profile=each).within_host for each in profiles]

    first, second, untimed, untimed_again = ranks(2, within_host)[0]
    assert first != second != untimed == untimed_again


@pytest.mark.parametrize(("hosts", "within_devices"), [("ab", None), ("aabb", 2), ("aaab", 3)])
def test_links_within_and_between_hosts_are_measured_apart(ranks, hosts, within_devices):
    cluster, *others = ranks(len(hosts), _measure_for_a_tiny_model, hosts)
    assert all(other == cluster for other in others)
    assert cluster.hosts == tuple("ab".index(host) for host in hosts)
    assert cluster.between_hosts.measured_devices == 2
    assert (cluster.within_host and cluster.within_host.measured_devices) == within_devices


def test_every_enclosing_control_group_limits_memory(tmp_path):
    files = {"proc/self/cgroup": "0::/jobs/mine\n"}
    for group, limit in (("", "max"), ("jobs/", "1000"), ("jobs/mine/", "5000")):
        for name, text in (("max", limit), ("current", "400"), ("stat", "anon 300\ninactive_file 100")):
            files[f"sys/fs/cgroup/{group}memory.{name}"] = text
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_free_bytes(tmp_path)) == [4700, 700]
