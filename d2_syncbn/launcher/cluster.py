"""Finding this process's place in a job that torchrun or SLURM started."""

import os
import re
from dataclasses import dataclass

from ..core.errors import InputError


@dataclass(frozen=True)
class Place:
    rank: int
    world_size: int
    local_rank: int
    machine: str  # equal for the ranks of one machine
    url: str


def external_place(dist_url: str | None) -> Place | None:
    """None if no other launcher started this process as one of several."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env and "LOCAL_RANK" in env:
        rank, local_rank = int(env["RANK"]), int(env["LOCAL_RANK"])
        machine = env.get("GROUP_RANK", str(rank - local_rank))
        return Place(rank, int(env["WORLD_SIZE"]), local_rank, machine, "env://")
    # Only srun sets this. A batch script is not a task, and an interactive shell has no peers.
    if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1 and "SLURM_PTY_PORT" not in env:
        rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
        return Place(rank, tasks, local_rank, env["SLURM_NODEID"], _slurm_url(dist_url))
    return None


def is_one_slurm_task_per_machine() -> bool:
    env = os.environ
    tasks = env.get("SLURM_STEP_NUM_TASKS")
    return "RANK" not in env and tasks is not None and tasks == env.get("SLURM_STEP_NUM_NODES")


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
