"""Starting a job on GPUs or CPU ranks, or joining one that is already started."""

import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from ..core.errors import InputError
from .cluster import (
    Place,
    check_joining,
    check_starting,
    external_place,
    is_one_slurm_task_per_machine,
)
from .rank import Task, bind_forks_to_parent, run_external
from .supervisor import Supervisor

DEFAULT_TIMEOUT = timedelta(minutes=30)


def launch(
    main_func: Callable[..., object],
    num_gpus_per_machine: int,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str | None = None,
    args: tuple[Any, ...] = (),
    timeout: timedelta = DEFAULT_TIMEOUT,
    *,
    device: str | None = None,
) -> None:
    """Run ``main_func(*args)`` on every rank, as detectron2's ``launch`` does.

    Started by torchrun or srun, the process joins that job as one rank. Otherwise it starts this
    machine's ranks, none of which outlives it. If one fails, all are ended, and the error that is
    raised ends with the first cause. SIGTERM, SIGUSR1 and a first Ctrl-C reach them as SIGTERM.

    Args:
        num_gpus_per_machine: the number of ranks on each machine, also on the CPU.
        dist_url: where the ranks meet, such as ``tcp://host:port``. One machine needs none.
        timeout: how long a rank waits in a collective before the job fails.
        device: "cuda" for NCCL or "cpu" for gloo. The default is "cuda" if there is a GPU.
    """
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    task = Task(main_func, tuple(args), torch.device(device).type, timeout)
    start(task, num_gpus_per_machine, num_machines, machine_rank, dist_url, "spawn")


def start(
    task: Task, ranks: int, machines: int, machine: int, url: str | None, start_method: str
) -> None:
    """Run ``task`` as `launch` describes, with ``ranks`` ranks on each of ``machines`` machines."""
    place = external_place(url)
    if place is None:
        check_starting(ranks, machines)
    elif ranks > 1 and machines <= place.world_size and is_one_slurm_task_per_machine(place):
        machines, machine, url, place = place.world_size, place.rank, place.url, None
    else:
        check_joining(place, ranks, machines)
    if problems := launch_problems(task.device, 1 if place else ranks, machines, machine):
        raise InputError("\n".join(problems))
    if place is not None:
        run_external(task, place)
    elif ranks * machines == 1:
        bind_forks_to_parent()
        task.main_func(*task.args)
    elif machines > 1 and url in (None, "auto"):
        raise InputError("Several machines need --dist-url tcp://HOST:PORT, with machine 0's HOST.")
    else:
        with tempfile.TemporaryDirectory(prefix="d2_syncbn-") as folder:
            url = f"file://{folder}/store" if url in (None, "auto") else str(url)
            places = [
                Place(machine * ranks + local, machines * ranks, local, str(machine), url)
                for local in range(ranks)
            ]
            Supervisor(task, places, start_method).run()


def launch_problems(device: str, ranks: int, machines: int, machine: int) -> list[str]:
    problems = []
    if ranks < 1 or machines < 1:
        problems.append(f"--num-gpus is {ranks} and --num-machines {machines}. Use 1 or more.")
    elif not 0 <= machine < machines:
        problems.append(f"--machine-rank is {machine}. Use one from 0 to {machines - 1}.")
    if device == "cuda" and (gpus := torch.cuda.device_count()) < ranks:
        problems.append(
            f"--num-gpus is {ranks}, and this machine has {gpus}. Use {gpus} or fewer."
            if gpus
            else "No GPU is available. Add `MODEL.DEVICE cpu` (for a .py config, "
            "`train.device=cpu`) to run on CPU ranks."
        )
    return problems
