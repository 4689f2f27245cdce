import json
import os
import sys

import pytest

from shardwise.cli.main import main
from shardwise.profiling.capacity import usable_cores
from tests.launch.jobs import finish, launcher, started, write_script


@pytest.fixture
def shardwise_run(monkeypatch, capfd, tmp_path):
    """`shardwise run` in this process: the exit status and standard error."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["shardwise", "run", *args])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, capfd.readouterr().err

    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.py").touch()
    return run


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("missing.py", "The script missing.py does not exist"),
        (".", "The script . cannot be read"),
        ("--devices 9999 empty.py", "9999 devices were asked for, but this host has"),
        ("--devices 0 empty.py", "0 is not a number of devices"),
        ("--layout fdsp=2 empty.py", "Did you mean fsdp?"),
        ("--layout plan.json empty.py", "The plan file plan.json does not exist"),
        ("--log-dir empty.py empty.py", "The logs cannot be written to empty.py"),
        ("--hosts 2 empty.py", "needs --host-rank and --rendezvous"),
        ("--hosts 2 --host-rank 2 empty.py", "--host-rank 2 is not among --hosts 2"),
        ("--hosts 2 --host-rank 0 --rendezvous localhost empty.py", "is not HOST:PORT"),
        ("--devices 2 empty.py", "empty.py ended without building a shardwise.Trainer"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(shardwise_run, command, message):
    status, err = shardwise_run(*command.split())
    assert status == 2
    assert err.count("shardwise: error: ") == 1
    assert message in err
    assert "Traceback" not in err


def test_help_and_version_do_not_import_torch():
    for option, expected in (("--help", "Exit status"), ("--version", "shardwise 0.")):
        with started("-X", "importtime", "-m", "shardwise", option) as process:
            status, out, imports = finish(process)
        assert (status, expected in out) == (0, True)
        assert not any(line.endswith(" torch") for line in imports.splitlines())


def test_two_jobs_at_once_each_start_ranks_alike_and_listen_on_loopback_only(tmp_path):
    (tmp_path / "beside.py").touch()
    script = write_script(
        tmp_path,
        """
        import json, random
        import beside, numpy, psutil

        (here / f"{os.environ['MASTER_PORT']}.up").touch()
        while len(list(here.glob("*.up"))) < 2:
            time.sleep(0.05)
        processes = psutil.Process(), psutil.Process().parent()
        connections = [each for process in processes for each in process.net_connections()]
        seen = {
            "draws": [torch.rand(1).item(), numpy.random.rand(), random.random(), hash("word")],
            "script": [__name__, __file__, sys.argv, sys.path[0], os.getcwd() in sys.path],
            "threads": torch.get_num_threads(),
            "listens": sorted({each.laddr.ip for each in connections if each.status == "LISTEN"}),
            "variables": [os.environ.get(name) for name in ("LOCAL_WORLD_SIZE", "SHARDWISE_LAYOUT")],
        }
        print(json.dumps(world().all_gather_object("seen", seen)))
        """,
    )
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    arguments = ["../job.py", "--devices", "7", "--help"]
    with (
        launcher("--devices", 2, "--layout", "dp=2", *arguments, cwd=elsewhere, env=env) as first,
        launcher("--devices", 1, script, env=env | {"OMP_NUM_THREADS": "2"}) as second,
    ):
        (status, out, err), (other_status, other_out, _) = finish(first), finish(second)
    assert (status, other_status, err) == (0, 0, "")
    (seen, seen_by_rank_1), (other,) = json.loads(out), json.loads(other_out)
    assert seen == seen_by_rank_1
    assert seen["draws"] != other["draws"]
    assert seen["script"] == ["__main__", str(elsewhere / "../job.py"), arguments, str(tmp_path), False]
    assert (seen["threads"], other["threads"]) == (max(1, usable_cores() // 2), 2)
    assert seen["listens"] == other["listens"] == ["127.0.0.1"]
    assert (seen["variables"], other["variables"]) == (["2", "dp=2"], ["1", None])
