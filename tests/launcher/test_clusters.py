"""Jobs on several machines, whose survivors are stuck as they would be under NCCL."""

import os
import re
import signal
import subprocess
import time

import jobs
import pytest
import torch
import torch.distributed as dist
from commands import Command, free_port, torchrun
from detectors import ROOT
from ranks import error_of

from d2_syncbn.core.devices import gpu_uuid
from d2_syncbn.engine.parallel import check_own_gpus
from d2_syncbn.launcher.launch import launch_flag_errors
from d2_syncbn.launcher.rank import local_groups

ALONE = (1, 1, 0, "auto")


def under_our_launcher(*job, ranks=1, env=None):
    url = f"tcp://127.0.0.1:{free_port()}"
    return [Command(ranks, 2, n, url, *job, entry=jobs.main, env=env) for n in range(2)]


def under_srun(*job, tasks=2, env=None):
    step = {"STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": tasks, "STEP_NODELIST": "127.0.0.1"}
    shared = {"MASTER_PORT": str(free_port()), **(env or {})}
    variables = [{**step, "PROCID": n, "NODEID": n, "LOCALID": 0} for n in range(tasks)]
    envs = [{f"SLURM_{k}": str(v) for k, v in task.items()} | shared for task in variables]
    return [Command(*ALONE, *job, entry=jobs.main, env=env) for env in envs]


def under_torchrun(*job, flags, env=None):
    # Forked workers need not import torch again.
    script = ("--nnodes=2", "--local-addr=127.0.0.1", "--start-method=fork", "--run-path")
    return [
        Command(*flags(n), *script, jobs.__file__, *ALONE, *job, entry=torchrun, env=env)
        for n in range(2)
    ]


def finish_soon(commands, statuses):
    """Check that all have ended within 30 s of the failure."""
    for command, status in zip(commands, statuses, strict=True):
        command.finish(status)
    [failed_at] = re.findall(r"failing at ([\d.]+)", "".join(c.output for c in commands))
    assert time.time() - float(failed_at) < 30


@pytest.mark.parametrize("victim", [0, 3], ids=["holder-of-the-store", "last-rank"])
def test_a_killed_rank_ends_both_machines_of_our_launcher(victim):
    commands = under_our_launcher("fail", victim, "SIGKILL", ranks=2)
    finish_soon(commands, [1, 1])
    own, other = commands if victim == 0 else reversed(commands)
    assert f"Rank {victim} failed first: it was killed by SIGKILL" in own.last_line
    assert re.search(f"Rank {victim} died|the job's first machine", other.last_line)


def test_a_killed_rank_ends_every_task_of_srun():
    commands = under_srun("fail", 2, "SIGKILL", tasks=3)
    finish_soon(commands, [1, 1, -signal.SIGKILL])
    assert all("Rank 2 died" in command.last_line for command in commands[:2])


def test_a_killed_rank_ends_both_agents_of_torchrun():
    master = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    commands = under_torchrun("fail", 1, "SIGKILL", flags=lambda n: (*master, f"--node-rank={n}"))
    finish_soon(commands, [1, 1])
    assert commands[0].output.count("Rank 1 died") == 2  # ours, and torchrun's summary


def test_a_death_is_noticed_while_a_rank_waits_in_the_store():
    survivor, victim = under_srun("fail_while_the_other_sets_up_a_group")
    victim.finish(-signal.SIGKILL)
    assert "Rank 1 died" in survivor.finish(1, timeout=30).last_line


def test_a_rank_that_holds_the_gil_past_the_timeout_is_not_taken_for_dead():
    for command in under_srun("outlast_the_others", 6, env={"JOB_TIMEOUT": "5"}):
        assert command.finish().last_line == "the ranks sum to 3"


def test_torchrun_restarts_a_job_on_two_machines(tmp_path):
    flags = ("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--max-restarts=2")
    for command in under_torchrun("fail_once", tmp_path / "failed", flags=lambda n: flags):
        assert command.finish(timeout=180).output.count("finished after a restart") == 1


def test_ranks_meet_in_a_used_store_whatever_their_restart_counts():
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(agent.port), "WORLD_SIZE": "2"}
    env |= {"LOCAL_RANK": "0", "TORCHELASTIC_USE_AGENT_STORE": "True"}

    def attempt(counts, *job):
        ranks = [{"RANK": str(n), "TORCHELASTIC_RESTART_COUNT": c} for n, c in enumerate(counts)]
        return [Command(*ALONE, *job, entry=jobs.main, env=env | rank) for rank in ranks]

    finish_soon(attempt("00", "fail", 1, "timeout"), [1, 1])
    for command in attempt("01", "meet"):
        assert command.finish(timeout=30).last_line == "the ranks sum to 3"


@pytest.mark.parametrize(
    "how, ending",
    [
        ("reset", "with ConnectionResetError: [Errno 104] Connection reset by peer"),
        ("timeout", "with TimeoutError: the download timed out"),
        ("assert", "with RuntimeError: CUDA error: device-side assert triggered Compile with DSA."),
    ],
)
def test_the_last_line_is_the_ranks_own_error(how, ending):
    command = Command(2, 1, 0, "auto", "fail", 1, how, entry=jobs.main).finish(1)
    assert command.last_line == f"Rank 1 failed first, {ending}"
    assert "Traceback" in command.output


def test_an_input_error_of_a_worker_is_one_line_on_every_task():
    for command in under_srun("fail", 1, "input"):
        assert command.finish(1).last_line == "Error on rank 1: The batch is bad. Fix it."
        assert "Traceback" not in command.output


def test_sigusr1_to_one_launcher_stops_both_machines():
    commands = under_our_launcher("wait_for_a_stop")
    for command in commands:
        command.wait_for("the ranks sum to 3")
    os.kill(commands[1].pid, signal.SIGUSR1)
    assert all(command.finish(75, timeout=30) for command in commands)


def rank_infos(*commands):
    output = "".join(command.finish().output for command in commands)
    found = re.findall(r"rank (\d) of \d has the local rank (\d) and GPU (\d), over (\w+)", output)
    return [(int(local), int(gpu), backend) for _, local, gpu, backend in sorted(found)]


def test_ranks_are_dealt_to_their_machines_gpus_evenly_or_not():
    commands = under_our_launcher("tell_place", ranks=3, env={"JOB_GPUS": "2"})
    assert rank_infos(*commands) == [(gpu, gpu, "gloo") for gpu in (0, 1, 0)] * 2


def test_each_local_group_has_one_rank_for_each_gpu():
    claims = [("a", "GPU-0"), ("a", "GPU-1"), ("a", "GPU-0"), ("b", "GPU-2"), ("b", "GPU-2")]
    assert local_groups(claims) == [[0, 1], [2], [3], [4]]


def test_a_device_number_that_would_put_all_ranks_on_one_gpu_is_refused():
    assert "where all 2 ranks would go" in launch_flag_errors(torch.device("cuda:1"), 2, 2, 1, 0)[0]
    check_own_gpus([(0, 0), (1, 1), (0, 0)], [[0, 1, 2]])
    assert "ranks 0, 1 on GPU 1" in error_of(check_own_gpus, [(1, 0), (1, 1)], [[0, 1]])


@pytest.mark.gpu
def test_ranks_share_one_gpu_under_our_launcher_and_under_srun():
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    env = {"JOB_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": first}
    ours = under_our_launcher("tell_place", ranks=2, env=env | {"JOB_GPUS": "1"})
    assert rank_infos(*ours) == [(0, 0, "gloo")] * 4
    assert rank_infos(*under_srun("tell_place", env=env)) == [(0, 0, "gloo")] * 2


def _print_uuid(argv):
    print(gpu_uuid(0))


@pytest.mark.gpu
@pytest.mark.simulated
def test_torch_2_4_tells_apart_the_gpus_that_srun_calls_0():
    env = {"SIMULATED_CUDA_LIKE_TORCH_2_4": "1", "CUDA_VISIBLE_DEVICES": "0"}
    tasks = [env | {"SIMULATED_CUDA_FIRST_CARD": card} for card in "001"]
    a, b, c = (Command(entry=_print_uuid, env=task).finish().last_line for task in tasks)
    assert a == b != c


TORCHRUN = "RANK=0 LOCAL_RANK=0 WORLD_SIZE="
SRUN = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 MASTER_ADDR=127.0.0.1 SLURM_STEP_NUM_NODES=2"


def launch_with(variables, ranks, machines=1):
    env = dict(word.split("=") for word in variables.split())
    return Command(ranks, machines, 0, "auto", "meet", entry=jobs.main, env=env)


@pytest.mark.parametrize(
    "variables, ranks, machines, message",
    [
        ("RANK=1 WORLD_SIZE=2", 1, 1, "set without LOCAL_RANK"),
        (f"{TORCHRUN}1", 8, 1, "8 rank(s) on each of 1 machine(s), more than"),
        (f"{TORCHRUN}8 LOCAL_WORLD_SIZE=1", 8, 1, "at most 1 on a machine"),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=4", 8, 1, "at most 2 on a machine"),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=2", 2, 4, "more than the job has"),
        ("SLURM_NTASKS=16", 1, 1, "16 tasks on 1 machine(s), but without srun"),
        ("SLURM_NTASKS=16 SLURM_JOB_NUM_NODES=2", 8, 1, "only 8 rank(s) on 1"),
    ],
)
def test_a_launch_that_would_shrink_or_split_is_refused(variables, ranks, machines, message):
    assert message in launch_with(variables, ranks, machines).finish(1, timeout=30).last_line


@pytest.mark.parametrize("tasks, warns", [(2, False), (16, True)])
def test_a_batch_script_may_start_the_ranks_of_its_one_machine(tasks, warns):
    command = launch_with(f"SLURM_NTASKS={tasks}", 2).finish()
    assert "the ranks sum to 3" in command.output
    assert ("without srun" in command.output) == warns


def test_rank_and_world_size_may_count_machines():
    for command in under_our_launcher("meet", env={"RANK": "0", "WORLD_SIZE": "2"}):
        assert command.finish().last_line == "the ranks sum to 3"


@pytest.mark.parametrize(
    "status, requeues", [(0, False), (1, False), (75, True), (128 + signal.SIGUSR1, True)]
)
def test_the_sbatch_script_requeues_only_after_a_stop(tmp_path, status, requeues):
    for name, body in (("srun", f'echo "$@"; exit {status}'), ("scontrol", 'echo "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    env = {"PATH": path, "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "6"}
    script = ["bash", ROOT / "tools/train.sbatch", "--config-file", "a.yaml"]
    done = subprocess.run(script, env=env, capture_output=True, text=True)
    assert done.returncode == status
    assert ("requeue 7" in done.stdout) == requeues
    assert "d2-syncbn train --resume --config-file a.yaml" in done.stdout
