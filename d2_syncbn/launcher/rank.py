"""One rank's process: it joins the job, runs the main function, and reports how it ended."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..compat import forget_groups, set_local_group
from ..core.comm.collectives import quiet_gloo, world_state
from ..core.comm.groups import new_sync_group, ranks_by_machine
from ..core.devices import gpu_uuid
from ..core.errors import VirtualRanksRequested
from ..core.exact.install import use_exact_backend
from .cluster import RankInfo, rank_variables
from .failure import (
    STOP_SIGNALS,
    Failure,
    FailureSource,
    other_errors,
    signal_handler,
    write_torchrun_error_file,
)
from .failure_broadcast import POLL_SECONDS, FailureBroadcast
from .parent import bind_forks_to_parent, bind_to_launcher
from .store import agree_on_prefix, connect, exchange

# Task 0 may serve the job's store, and goes on doing so for the ranks that the tasks start.
_kept_stores: list[dist.Store] = []


@dataclass(frozen=True)
class Task:
    """The main function that each rank runs, and how the ranks are set up."""

    main_func: Callable[..., object]
    args: tuple[Any, ...]
    device: str
    timeout: timedelta
    gpus: int = 0  # how many GPUs a machine's ranks share; 0 means all of them
    is_exact: bool = False  # whether the exact backend also serves where NCCL could


def run_supervised(task: Task, rank_info: RankInfo, local_size: int, pipe: Connection) -> None:
    """The body of a process that our own launcher started."""
    bind_to_launcher()
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)  # as in a process started by hand
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher passes Ctrl-C on as SIGTERM
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    if task.device == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // local_size))
    one_machine = local_size == rank_info.world_size
    if one_machine and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.update(rank_variables(rank_info, _gpu_number(task, rank_info)))
    sending = threading.Lock()

    def send(failure: Failure) -> None:
        with sending:
            pipe.send(failure)

    def report(own: Failure, board: FailureBroadcast | None) -> None:
        send(own)
        if board is not None:
            send(board.post(own))
        # Stay until the launcher ends all ranks. Leaving would break the others' connections,
        # and their errors would bury this one.
        threading.Event().wait()

    _run(task, rank_info, report, None if one_machine else send)


def run_external(task: Task, rank_info: RankInfo) -> int:
    """Run as one rank of a job that torchrun or SLURM started.

    Returns:
        0, or the number of virtual ranks that the main function has asked for.
    """
    asked = 0

    def main() -> None:
        nonlocal asked
        try:
            task.main_func(*task.args)
        except VirtualRanksRequested as request:
            asked = request.count
            _kept_stores.append(connect(rank_info, task.timeout))

    def leave(first: Failure, text: str | None = None) -> NoReturn:
        print(text or first.text, file=sys.stderr, flush=True)
        write_torchrun_error_file(first.summary)
        time.sleep(3 * POLL_SECONDS)  # this rank may hold the store, which the others must read
        os._exit(first.status)  # an orderly exit could wait for ever on the other ranks

    def leave_for_peer(first: Failure) -> NoReturn:
        sys.stdout.flush()
        leave(first)

    def report(own: Failure, board: FailureBroadcast | None) -> None:
        if (
            own.source != FailureSource.ECHO
        ):  # at once, since NCCL may be about to abort the process
            print(own.trace, end="", file=sys.stderr, flush=True)
        first = own
        if board is not None:
            fallback = threading.Timer(10 * POLL_SECONDS, leave, [own])  # if the store froze
            fallback.start()
            first = board.post(own)
            fallback.cancel()
        is_own = first.rank == own.rank
        leave(first, other_errors(first, [own]) + (first.summary if is_own else first.text))

    print(
        f"Joining as rank {rank_info.rank} of {rank_info.world_size} at {rank_info.url}.",
        file=sys.stderr,
    )
    watched = leave_for_peer if rank_info.world_size > 1 else None
    _run(replace(task, main_func=main, args=()), rank_info, report, watched)
    return asked


def _run(
    task: Task,
    rank_info: RankInfo,
    report: Callable[[Failure, FailureBroadcast | None], None],
    on_peer_failure: Callable[[Failure], None] | None,
) -> None:
    """Join the job and run the task. A failure goes to ``report``, which never returns."""
    bind_forks_to_parent()
    board = None
    try:
        store = connect(rank_info, task.timeout)
        prefix = agree_on_prefix(store, rank_info, task.timeout)
        if on_peer_failure is not None:
            own_connection = dist.PrefixStore(prefix, connect(rank_info, task.timeout))
            board = FailureBroadcast(own_connection, rank_info, task.timeout, on_peer_failure)
        _join(task, rank_info, dist.PrefixStore(prefix, store))
        try:
            task.main_func(*task.args)
        except SystemExit as request:
            if request.code:
                raise
        _free_groups()
        if board is not None:
            board.wait_for_all()
    except BaseException as error:
        with signal_handler(STOP_SIGNALS, lambda number, frame: None):
            sys.stdout.flush()
            report(Failure.of(error, rank_info.rank), board)
    if board is not None:
        board.close()


def _gpu_number(task: Task, rank_info: RankInfo) -> int:
    gpus = task.gpus or (
        torch.cuda.device_count() if task.device == "cuda" else rank_info.world_size
    )
    return rank_info.local_rank % gpus


def _set_device(task: Task, rank_info: RankInfo) -> str:
    """Make this rank's GPU the current one, and return a name that only that device has."""
    index = _gpu_number(task, rank_info)
    if task.device != "cuda":
        return f"{rank_info.machine}/{index}"
    torch.cuda.set_device(index)
    return gpu_uuid(index)


def _join(task: Task, rank_info: RankInfo, store: dist.Store) -> None:
    """Connect to the other ranks, and make the process groups."""
    own = [rank_info.machine, _set_device(task, rank_info)]
    claims = exchange(store, rank_info, own)
    os.environ["LOCAL_WORLD_SIZE"] = str(sum(machine == rank_info.machine for machine, _ in claims))
    devices = len({device for _, device in claims})
    is_nccl = task.device == "cuda" and devices == rank_info.world_size  # NCCL cannot share a GPU
    if task.device == "cuda" and not is_nccl and rank_info.rank == 0:
        print(f"{rank_info.world_size} ranks share {devices} GPU(s), over gloo.", file=sys.stderr)
    with nullcontext() if is_nccl else quiet_gloo():
        dist.init_process_group(
            "nccl" if is_nccl else "gloo",
            store=dist.PrefixStore("world", store),
            rank=rank_info.rank,
            world_size=rank_info.world_size,
            timeout=task.timeout,
        )
    if task.is_exact or not is_nccl:
        use_exact_backend()
    world_state().timeout = task.timeout
    world_state().machines = ranks_by_machine(rank_info.machine)
    set_local_group(new_sync_group(ranks=local_groups(claims)))


def _free_groups() -> None:
    """Drop the last references to the process groups, which is what ends gloo's threads.

    A thread that frees a tensor while Python shuts down would abort the process.
    """
    forget_groups()
    gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()


def local_groups(claims: Sequence[Sequence[str]]) -> list[list[int]]:
    """detectron2's local groups, from each rank's machine and device.

    Scripts, and detectron2's DDP, take the local rank for the number of their GPU. So where ranks
    share GPUs, a machine has several groups, each with one rank for each GPU.
    """
    groups: dict[tuple[str, int], list[int]] = {}
    earlier = Counter[tuple[str, str]]()
    for rank, (machine, device) in enumerate(claims):
        groups.setdefault((machine, earlier[machine, device]), []).append(rank)
        earlier[machine, device] += 1
    return list(groups.values())
