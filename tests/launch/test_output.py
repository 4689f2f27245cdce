from shardwise.launch.script import run_script
from shardwise.launch.workers import RankOutput
from tests.launch.jobs import write_script

TALK = """
    import ctypes
    print(f"out of {rank}")
    print(f"err of {rank}", file=sys.stderr)
    ctypes.CDLL(None).printf(b"host:1:1 [%d] NCCL INFO Init\\n", rank)  # As NCCL writes.
    shardwise.barrier()
    """


def test_each_ranks_log_holds_its_output_and_its_end_across_restarts(tmp_path, capfd):
    ending = """
    if rank == 1 and attempt == 0:
        os.kill(os.getpid(), signal.SIGBUS)
    if rank == 1:
        raise KeyError("the last cause")
    time.sleep(300)
    """
    script, logs = write_script(tmp_path, TALK + ending), tmp_path / "new" / "logs"
    assert run_script(script, devices=2, max_restarts=1, log_dir=str(logs)) == 1
    out, err = capfd.readouterr()
    assert out == "out of 0\nhost:1:1 [0] NCCL INFO Init\n" * 2
    assert (err.count("err of 0"), err.count("err of 1")) == (2, 2)
    assert "Rank 1 was killed by SIGBUS. The usual cause is a full /dev/shm" in err
    texts = [(logs / f"rank{rank}.log").read_text() for rank in range(2)]
    for rank, text in enumerate(texts):
        assert [text.count(x) for x in (f"out of {rank}", f"err of {rank}", f"[{rank}] NCCL")] == [2, 2, 2]
        assert f"of {1 - rank}" not in text
    assert "killed by SIGBUS" in texts[1]
    assert texts[1].endswith("KeyError: 'the last cause'\n")


def test_nccl_debug_is_shown_for_every_rank_without_a_log(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    assert run_script(write_script(tmp_path, TALK), devices=2) == 0
    shown = "".join(capfd.readouterr())
    assert [shown.count(x) for x in ("[0] NCCL INFO", "[1] NCCL INFO", "out of 0", "out of 1")] == [
        1,
        1,
        1,
        0,
    ]


def test_a_log_that_cannot_be_written_is_given_up_with_one_note(tmp_path, capsys):
    output = RankOutput(0, tmp_path / "removed")
    output.log(b"first")
    output.log(b"second")
    assert capsys.readouterr().err.count("rank0.log cannot be written") == 1
