import pytest

from shardwise.hardware.read import read_cluster


@pytest.mark.usefixtures("forked_ranks")
def test_the_devices_and_their_link_are_shown_and_saved(shardwise_command):
    status, out, _ = shardwise_command("probe --devices 2 -o cluster.toml")
    assert status == 0
    cluster = read_cluster("cluster.toml")
    assert (len(cluster.devices), cluster.measured, cluster.between_hosts) == (2, True, None)
    assert cluster.devices[0].name in out
    assert "within a host" in out


def test_a_file_that_cannot_be_written_is_refused_before_any_measuring(shardwise_command):
    assert shardwise_command("probe -o none/cluster.toml").refuses("Cannot write none/cluster.toml")
