import pytest

from shardwise.distributed.env import RankEnv, read_rank_env
from shardwise.errors import InputError

SRUN = {
    "SLURM_JOB_ID": "81",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "16",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[03-04]",
    "SLURM_PROCID": "11",
    "SLURM_LOCALID": "3",
    "SLURM_NODEID": "1",
}


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu[03-04]", "gpu03"), ("a7,b[1-2]", "a7"), ("r[2,5]n[08-11,14],login", "r2n08"), ("one", "one")],
)
def test_slurm_tasks_meet_on_the_steps_first_host(hosts, first):
    env = read_rank_env(SRUN | {"SLURM_STEP_NODELIST": hosts})
    assert (env.rank, env.world_size, env.local_rank, env.address) == (11, 16, 3, first)


def test_a_slurm_steps_tasks_share_a_port_that_its_neighbours_do_not():
    port = read_rank_env(SRUN).port
    assert read_rank_env(SRUN | {"SLURM_PROCID": "0"}).port == port
    assert port not in [
        read_rank_env(SRUN | other).port for other in ({"SLURM_JOB_ID": "82"}, {"SLURM_STEP_ID": "1"})
    ]


def test_a_batch_script_without_srun_is_one_process():
    assert read_rank_env({"SLURM_JOB_ID": "81", "SLURM_NTASKS": "16", "SLURM_PROCID": "0"}) == RankEnv()


def test_a_step_of_one_task_is_one_process():
    assert read_rank_env(SRUN | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}) == RankEnv()


def test_a_launcher_under_srun_overrides_slurm():
    env = read_rank_env(SRUN | {"RANK": "1", "WORLD_SIZE": "4"})
    assert (env.rank, env.world_size) == (1, 4)


@pytest.mark.parametrize(("rank", "message"), [("two", "RANK should be a whole number"), ("4", "not among")])
def test_impossible_variables_are_refused(rank, message):
    with pytest.raises(InputError, match=message):
        read_rank_env({"RANK": rank, "WORLD_SIZE": "4"})


def test_the_shell_of_an_interactive_step_is_one_process():
    assert read_rank_env(SRUN | {"SLURM_PTY_PORT": "40001"}) == RankEnv()
