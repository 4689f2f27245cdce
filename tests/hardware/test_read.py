import pytest

from shardwise.errors import InputError
from shardwise.hardware.catalogue import built_in
from shardwise.hardware.links import parse_rate
from shardwise.hardware.read import read_cluster


@pytest.mark.parametrize(
    ("typed", "count", "name"),
    [
        ("8xa100-80gb", 8, "A100-SXM-80GB"),
        ("8 x A100 80GB", 8, "A100-SXM-80GB"),
        ("8\u00d7A100_40G", 8, "A100-SXM-40GB"),
        ("NVIDIA H100 80GB HBM3", 1, "H100-SXM-80GB"),
        ("NVIDIA A100-SXM4-40GB", 1, "A100-SXM-40GB"),
        ("2x NVIDIA A100 80GB PCIe", 2, "A100-PCIe-80GB"),
        ("Tesla V100-SXM2-16GB", 1, "V100-SXM-16GB"),
        ("NVIDIA GeForce RTX 4090", 1, "RTX4090-24GB"),
        ("8x4090", 8, "RTX4090-24GB"),
        ("RTX 3090 24GB", 1, "RTX3090-24GB"),
        ("4 T4", 4, "T4-16GB"),
        ("H100:4", 4, "H100-SXM-80GB"),
        ("L40S x 2", 2, "L40S-48GB"),
        ("8 H100s", 8, "H100-SXM-80GB"),
        ("2x8 H100", 16, "H100-SXM-80GB"),
        ("2 nodes x 8 H100", 16, "H100-SXM-80GB"),
        ("2 x 8 x H100", 16, "H100-SXM-80GB"),
        ("8x80GB A100", 8, "A100-SXM-80GB"),
        ("8 x 40 GB A100", 8, "A100-SXM-40GB"),
        ("8xa100-40", 8, "A100-SXM-40GB"),
        ("8xA10040GB", 8, "A100-SXM-40GB"),
        ("2x T4, 1x T4", 3, "T4-16GB"),
        ("A10G", 1, "A10G-24GB"),
        ("A10 24GB", 1, "A10-24GB"),
        ("8xAMD Instinct MI300X", 8, "MI300X-192GB"),
        ("8xH100-96GB-HBM2e-500W", 8, "H100-SXM-96GB"),
    ],
)
def test_devices_are_found_as_people_and_drivers_spell_them(typed, count, name):
    assert [device.name for device in read_cluster(typed).devices] == [name] * count


@pytest.mark.parametrize("name", built_in()["devices"])
def test_every_catalogue_device_reads_back_with_links_that_slow_with_size(name):
    cluster = read_cluster(f"2x2x{name}")
    assert cluster.devices[0].name == name
    for link in (cluster.within_host, cluster.between_hosts):
        for curve in (link.all_reduce, link.all_gather, link.reduce_scatter, link.send):
            assert list(curve.seconds) == sorted(curve.seconds)


def test_every_catalogue_entry_names_its_source_and_explains_its_estimates():
    catalogue = built_in()
    for entry in [*catalogue["devices"].values(), *catalogue["links"].values(), catalogue["network"]]:
        assert entry["source"]
        assert set(entry.get("estimated", ())) <= set(entry)
        assert "note" in entry or "estimated" not in entry


def test_hosts_times_devices():
    cluster = read_cluster("4x8xH100")
    assert cluster.hosts == tuple(rank // 8 for rank in range(32))
    assert (cluster.within_host.name, cluster.between_hosts.name) == ("NVLink 4", "3200 Gbit/s")
    assert any("3200 Gbit/s" in line for line in cluster.assumptions)


def test_a_large_count_fills_hosts_of_eight_and_says_so():
    cluster = read_cluster("12xH100")
    assert cluster.hosts == (0,) * 8 + (1,) * 4
    assert any("hold 8 devices" in line for line in cluster.assumptions)
    assert read_cluster("1x16xV100").between_hosts is None


def test_mixed_devices_share_a_host_and_its_slowest_link():
    cluster = read_cluster("2xRTX5090 + 1xRTX3090")
    assert [device.name for device in cluster.devices] == ["RTX5090-32GB"] * 2 + ["RTX3090-24GB"]
    assert cluster.hosts == (0, 0, 0)
    assert cluster.within_host.name == "PCIe 4"


def test_an_ambiguous_name_says_which_was_taken():
    assert any("A100 is taken as A100-SXM-80GB" in line for line in read_cluster("A100").assumptions)
    assert read_cluster("A100-SXM-80GB").assumptions == ()


def test_a_precision_that_a_device_lacks_has_no_rate():
    device = read_cluster("V100-16GB").devices[0]
    assert (device.bf16_flops, device.fp16_flops, device.memory_bytes) == (None, 125e12, 16 * 2**30)


def test_a_measured_curve_gives_back_the_published_bus_bandwidth():
    link = read_cluster("8xH200").within_host
    assert link.all_reduce.wire_bytes[-1] / link.all_reduce.seconds[-1] == pytest.approx(482.26e9)
    assert link.all_gather.wire_bytes[-1] / link.all_gather.seconds[-1] == pytest.approx(361.4e9, rel=1e-3)


@pytest.mark.parametrize(
    "typed",
    [
        "100Gbit",
        "100 Gbps",
        "100 GBPS",
        "100gb/s",
        "100 Gbit/s",
        "100GbE",
        "100G",
        "12.5GB/s",
        "0.1Tbit",
        "4x25Gb",
    ],
)
def test_rates_are_read_in_bits_or_bytes(typed):
    assert parse_rate(typed) == pytest.approx(12.5e9)


@pytest.mark.parametrize("typed", ["100", "100GB", "0Gbit", "-1Gbit", "fast", "", 100])
def test_a_rate_without_a_clear_unit_is_refused(typed):
    with pytest.raises(InputError, match="100Gbit"):
        read_cluster("2x8xH100", network=typed)


def test_the_network_replaces_the_usual_one_and_has_no_effect_on_one_host():
    for cluster in ("2x8xH100", read_cluster("2x8xH100")):
        send = read_cluster(cluster, network="1 Gbps").between_hosts.send
        assert send.wire_bytes[-1] / send.seconds[-1] == pytest.approx(0.95 * 125e6, rel=1e-3)
    alone = read_cluster("8xH100", network="1 Gbps")
    assert alone.between_hosts is None
    assert "The network has no effect on one host." in alone.assumptions


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("8xH1000", "nearest known: H100-SXM-80GB"),
        ("Tesla V100S", "nearest known: V100"),
        ("2xCPU", "leave the cluster out"),
        ("8", "a count and a device"),
        ("L40", "L40S-48GB"),
        ("A100-24GB", "A100-SXM-80GB, A100-SXM-40GB"),
        ("0xH100", "counts of 1 or more"),
        ("1.5xH100", "counts of 1 or more"),
        ("2x2x2xH100", "not a cluster"),
        ("8xH100+", "not a cluster"),
        ("", "not a cluster"),
        ("99999999999x8xH100", "up to 65,536"),
        ("missing.toml", "Cannot read the cluster file"),
        (8, "Give text"),
    ],
)
def test_a_bad_cluster_gets_the_cause_and_the_fix(typed, message):
    with pytest.raises(InputError, match=message):
        read_cluster(typed)
