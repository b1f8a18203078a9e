"""Finding this process's rank in a job that torchrun or SLURM started."""

import math
import os
import re
import sys
from dataclasses import dataclass, replace
from urllib.parse import urlparse

from ..core.errors import InputError


@dataclass(frozen=True)
class RankInfo:
    """A process's rank and machine, and the address at which its job's ranks connect."""

    rank: int
    world_size: int
    local_rank: int
    machine: str  # equal for the ranks of one machine
    url: str
    master: str = ""  # the HOST:PORT that a rank's own code may use, if our launcher started it
    is_served: bool = False  # whether a process that is no rank already serves the job's store


def external_rank_info(dist_url: str | None) -> RankInfo | None:
    """This process's rank from torchrun's or SLURM's variables, or None without them."""
    env = os.environ
    if _has_torchrun_variables():
        rank = int(env["RANK"])
        local_rank = int(env["LOCAL_RANK"])
        machine = env.get("GROUP_RANK", str(rank - local_rank))
        return RankInfo(rank, int(env["WORLD_SIZE"]), local_rank, machine, "env://")
    # Only srun sets this. A batch script is not a task, and an interactive shell has no peers.
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks > 1 and "SLURM_PTY_PORT" not in env:
        rank = int(env["SLURM_PROCID"])
        local_rank = int(env["SLURM_LOCALID"])
        return RankInfo(rank, tasks, local_rank, env["SLURM_NODEID"], _slurm_url(dist_url))
    return None


def local_rank_range(count: int, number: int, sharers: int) -> range:
    """The consecutive ranks, of ``count``, that one of several machines or tasks starts."""
    each, extra = divmod(count, sharers)
    start = number * each + min(number, extra)
    return range(start, start + each + (number < extra))


def ranks_of_task(task: RankInfo, count: int, *, is_served: bool) -> list[RankInfo]:
    """The ranks, of ``count``, that a task of torchrun or srun starts. All get the task's GPU."""
    master = urlparse(task.url).netloc
    if task.url == "env://":
        master = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    common = replace(task, world_size=count, master=master, is_served=is_served)
    return [
        replace(common, rank=rank) for rank in local_rank_range(count, task.rank, task.world_size)
    ]


def rank_variables(rank_info: RankInfo, gpu: int) -> dict[str, str]:
    """What torchrun would set. Scripts take the local rank for the number of their GPU."""
    host, _, port = rank_info.master.rpartition(":")
    variables = {
        "RANK": rank_info.rank,
        "WORLD_SIZE": rank_info.world_size,
        "LOCAL_RANK": gpu,
        "GROUP_RANK": rank_info.machine,
        "ROLE_RANK": rank_info.rank,
        "ROLE_WORLD_SIZE": rank_info.world_size,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
    }
    if rank_info.is_served:  # torch then makes rank 0 a client too, as it does under torchrun
        variables["TORCHELASTIC_USE_AGENT_STORE"] = True
        variables["TORCHELASTIC_RESTART_COUNT"] = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return {name: str(value) for name, value in variables.items()}


def _has_torchrun_variables() -> bool:
    return {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys()


def is_one_slurm_task_per_machine(rank_info: RankInfo) -> bool:
    nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", 0))
    return not _has_torchrun_variables() and rank_info.world_size == nodes


def check_flags_match_external_job(rank_info: RankInfo, ranks: int, machines: int) -> None:
    """Refuse flags that ask for more ranks than the other launcher has started."""
    env = os.environ
    if _has_torchrun_variables():
        source = "RANK and LOCAL_RANK"
        here = int(env.get("LOCAL_WORLD_SIZE", rank_info.world_size))
        way_out = "start that many with torchrun, or unset RANK, LOCAL_RANK and WORLD_SIZE"
    else:
        source = "srun's variables"
        here = math.ceil(rank_info.world_size / int(env.get("SLURM_STEP_NUM_NODES", 1)))
        way_out = "give srun one task for each GPU or one for each machine"
    flags = f"The flags ask for {ranks} rank(s) on each of {machines} machine(s)"
    if ranks > here or ranks * machines > rank_info.world_size:
        raise InputError(
            f"{flags}, more than the job has: {source} make this process rank {rank_info.rank} of "
            f"{rank_info.world_size}, with at most {here} on a machine. Leave out the flags, or "
            f"{way_out}."
        )
    if ranks not in (1, here) and rank_info.local_rank == 0:
        print(f"Warning: {flags}, which is ignored since {source} are set.", file=sys.stderr)


def check_no_external_job(ranks: int, machines: int) -> None:
    """Refuse to start a job of our own where the environment describes a larger one."""
    env = os.environ
    world = int(env.get("WORLD_SIZE", 1)) if "RANK" in env else 1
    if world > 1 and machines == 1:
        raise InputError(
            f"RANK and WORLD_SIZE={world} are set without LOCAL_RANK, so each process would train "
            "alone. If they count ranks, set LOCAL_RANK too. If they count machines, pass "
            "--num-machines $WORLD_SIZE --machine-rank $RANK --dist-url "
            "tcp://$MASTER_ADDR:$MASTER_PORT. To run alone, unset them."
        )
    tasks = int(env.get("SLURM_NTASKS", 1))
    nodes = int(env.get("SLURM_JOB_NUM_NODES", 1))
    if "SLURM_STEP_NUM_TASKS" in env or (ranks * machines >= tasks and machines >= nodes):
        return
    problem = (
        f"SLURM gave this job {max(tasks, nodes)} tasks on {nodes} machine(s), but without srun "
        f"this command starts only {ranks * machines} rank(s) on {machines}. Put `srun` in front "
        "of it, or `srun --nodes 1 --ntasks 1` to use a part of the job on purpose."
    )
    if ranks * machines == 1 or machines < nodes:
        raise InputError(problem)
    print(f"Warning: {problem}", file=sys.stderr)  # tasks are also a common way to ask for cores


def _slurm_url(dist_url: str | None) -> str:
    env = os.environ
    # detectron2's argument parser defaults to a loopback address, which other machines cannot use.
    if dist_url not in (None, "auto") and "//127.0.0.1:" not in str(dist_url):
        return str(dist_url)
    host = env.get("MASTER_ADDR") or first_host(env.get("SLURM_STEP_NODELIST", ""))
    port = env.get("MASTER_PORT") or 20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000
    return f"tcp://{host}:{port}"


def first_host(node_list: str) -> str:
    """The first name of a SLURM list such as ``gpu[03-05,09],gpu12``."""
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]
    if not host:
        raise InputError("SLURM gave no node list. Set MASTER_ADDR to rank 0's machine.")
    return host
