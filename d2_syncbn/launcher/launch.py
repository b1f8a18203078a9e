"""Starting a job on GPUs or CPU ranks, or joining one that is already started."""

import gc
import pickle
import socket
import tempfile
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import urlparse

import torch

from ..core.errors import InputError, VirtualRanksRequested, describe
from .cluster import (
    RankInfo,
    check_flags_match_external_job,
    check_no_external_job,
    external_rank_info,
    is_one_slurm_task_per_machine,
    local_rank_range,
    ranks_of_task,
)
from .parent import bind_forks_to_parent
from .rank import Task, run_external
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
    num_ranks: int | None = None,
) -> None:
    """Run ``main_func(*args)`` on every rank, as detectron2's ``launch`` does.

    Started by torchrun or srun, the process joins that job as one rank. Otherwise it starts this
    machine's ranks, none of which outlives it. If one fails, all are ended, and the error that is
    raised ends with the first cause. SIGTERM, SIGUSR1 and a first Ctrl-C reach them as SIGTERM.
    If ``main_func`` builds a trainer with more SOLVER.VIRTUAL_RANKS than the job has processes, it
    starts again in that many. Each task of torchrun or srun then starts its share, on its GPU.

    Args:
        num_gpus_per_machine: the number of GPUs on each machine, or on the CPU of ranks.
        dist_url: where the ranks meet, such as ``tcp://host:port``. One machine needs none.
        timeout: how long a rank waits in a collective before the job fails.
        device: "cuda" for NCCL or "cpu" for gloo. The default is "cuda" if there is a GPU.
        num_ranks: the number of ranks on each machine, which share its GPUs if they are more.
            A rank's local rank is the number of its GPU. The default is one a GPU.
    """
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    task = Task(main_func, tuple(args), device, timeout)
    start(
        task,
        gpus=num_gpus_per_machine,
        machines=num_machines,
        machine=machine_rank,
        url=dist_url,
        ranks=num_ranks,
    )


def start(
    task: Task,
    *,
    gpus: int,
    machines: int = 1,
    machine: int = 0,
    url: str | None = None,
    start_method: str = "spawn",
    ranks: int | None = None,
    virtual_ranks: int = 0,
    alone: bool = False,
) -> None:
    """Run ``task`` as `launch` describes.

    Args:
        virtual_ranks: their number, if it is known before the main function runs.
        alone: start new processes on this machine, whatever torchrun's or SLURM's variables say.
    """
    device = torch.device(task.device)
    task = replace(task, device=device.type, gpus=0 if ranks is None else gpus)
    ranks = gpus if ranks is None else ranks
    rank_info = None if alone else external_rank_info(url)
    if rank_info is None:
        if not alone:
            check_no_external_job(ranks, machines)
    elif (
        ranks > 1 and machines <= rank_info.world_size and is_one_slurm_task_per_machine(rank_info)
    ):
        # srun has started one launcher on each machine, which starts that machine's ranks.
        machines = rank_info.world_size
        machine = rank_info.rank
        url = rank_info.url
        rank_info = None
    else:
        check_flags_match_external_job(rank_info, ranks, machines)
    needed = 1 if rank_info and not task.gpus else gpus
    problems = launch_flag_errors(device, needed, ranks, machines, machine)
    if problems:
        raise InputError("\n".join(problems))
    if rank_info is None and machines > 1 and url in (None, "auto"):
        raise InputError("Several machines need --dist-url tcp://HOST:PORT, with machine 0's HOST.")
    processes = rank_info.world_size if rank_info else ranks * machines
    supervise = partial(_supervise, machines=machines, machine=machine, url=url)
    starts_again = virtual_ranks <= processes
    if starts_again:
        if rank_info is not None:
            virtual_ranks = run_external(task, rank_info)
        elif processes == 1 and not alone:
            bind_forks_to_parent()
            virtual_ranks = _requested_virtual_ranks(partial(task.main_func, *task.args))
        else:
            virtual_ranks = _requested_virtual_ranks(
                partial(supervise, task, processes, start_method)
            )
        if not virtual_ranks:
            return
        _prepare_restart(task, virtual_ranks)
        # A process that has run torch's operators cannot fork. On several machines, the time that
        # new interpreters take to start also lets the first job's store close.
        start_method = "spawn"
    if rank_info is None:
        supervise(replace(task, gpus=gpus, is_exact=True), virtual_ranks, start_method)
    else:
        rank_infos = ranks_of_task(rank_info, virtual_ranks, is_served=starts_again)
        Supervisor(replace(task, is_exact=True), rank_infos, start_method).run()


def _requested_virtual_ranks(job: Callable[[], object]) -> int:
    """Run ``job``. If it ends by asking for virtual ranks, return their number, and otherwise 0."""
    try:
        job()
    except VirtualRanksRequested as request:
        return request.count
    return 0


def _prepare_restart(task: Task, count: int) -> None:
    """Check that the task can be sent to new processes, and free this one's memory."""
    try:
        pickle.dumps(task)
    except Exception as error:
        raise InputError(
            f"The processes of the {count} virtual ranks cannot be given the main function and its "
            f"arguments ({describe(error)}). Define it at the top of a module."
        ) from None
    print(f"Starting again, in a process for each of the {count} virtual ranks.", flush=True)
    gc.collect()  # a rank that ran in this process may have left a model behind
    torch.cuda.empty_cache()


def _supervise(
    task: Task, count: int, start_method: str, *, machines: int, machine: int, url: str | None
) -> None:
    """Run this machine's share of ``count`` ranks."""
    own = local_rank_range(count, machine, machines)
    with tempfile.TemporaryDirectory(prefix="d2_syncbn-") as folder:
        url = f"file://{folder}/store" if url in (None, "auto") else str(url)
        master = urlparse(url).netloc or _free_address()
        rank_infos = [RankInfo(n, count, n - own.start, str(machine), url, master) for n in own]
        Supervisor(task, rank_infos, start_method).run()


def _free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def launch_flag_errors(
    device: torch.device, gpus: int, ranks: int, machines: int, machine: int
) -> list[str]:
    """A message for each launch flag that cannot work on this machine."""
    problems = []
    if gpus < 1 or machines < 1:
        problems.append(f"--num-gpus is {gpus} and --num-machines {machines}. Use 1 or more.")
    elif not 0 <= machine < machines:
        problems.append(f"--machine-rank is {machine}. Use one from 0 to {machines - 1}.")
    if ranks < gpus:
        problems.append(f"--num-ranks is {ranks}, which leaves some of {gpus} GPUs idle. Raise it.")
    if device.type == "cuda" and device.index and ranks > 1:
        problems.append(
            f"The device is {device}, where all {ranks} ranks would go. Set it to 'cuda', and "
            "choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    found = torch.cuda.device_count() if device.type == "cuda" else gpus
    if 0 < found < gpus:
        problems.append(
            f"--num-gpus is {gpus}, and this machine has {found}. To run {ranks} ranks on it, pass "
            f"--num-gpus {found} --num-ranks {ranks}."
        )
    elif found < gpus:
        problems.append(
            "No GPU is available. Add `MODEL.DEVICE cpu` (for a .py config, "
            "`train.device=cpu`) to run on CPU ranks."
        )
    return problems
