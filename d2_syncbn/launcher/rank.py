"""The life of one rank: joining the job, running the main function, and reporting its end."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from ..compat import forget_groups, set_local_group
from ..core.comm.collectives import current_job
from ..core.comm.groups import new_sync_group, ranks_by_machine
from ..core.errors import InputError
from .cluster import Place
from .failure import POLL_SECONDS, Failure, FailureBoard

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Task:
    main_func: Callable[..., object]
    args: tuple[Any, ...]
    device: str
    timeout: timedelta


def _die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before we asked
        os._exit(1)


@cache
def bind_forks_to_parent() -> None:
    """Have Linux kill loader workers when their rank dies, however it dies."""
    forker: list[int | None] = [None]

    def before() -> None:
        # The signal comes when the forking thread ends, so only the main thread's forks get it.
        forker[0] = os.getpid() if threading.current_thread() is threading.main_thread() else None

    def in_child() -> None:
        if forker[0] is not None:
            _die_with(forker[0])

    if sys.platform == "linux":
        os.register_at_fork(before=before, after_in_child=in_child)


def run_supervised(task: Task, place: Place, local_size: int, pipe: Connection) -> None:
    """The body of a process that our own launcher started."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None and launcher.pid is not None
    if sys.platform == "linux":
        _die_with(launcher.pid)
        multiprocessing.set_start_method("fork", force=True)  # as in a process started by hand
    else:

        def watch_launcher() -> None:
            launcher.join()
            os._exit(1)

        threading.Thread(target=watch_launcher, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher passes Ctrl-C on as SIGTERM
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if task.device == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // local_size))
    one_machine = local_size == place.world_size
    if one_machine and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    def report(error: BaseException, board: FailureBoard | None) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        failure = Failure.of(error, place.rank)
        sys.stdout.flush()
        pipe.send(failure)
        if board is not None:
            pipe.send(board.post(failure))
        # Stay until the launcher ends all ranks. Leaving would break the others' connections,
        # and their errors would bury this one.
        threading.Event().wait()

    _run(task, place, report, None if one_machine else pipe.send)


def run_external(task: Task, place: Place) -> None:
    """Run as one rank of a job that torchrun or SLURM started."""

    def leave(failure: Failure, linger: float = 0.0) -> NoReturn:
        sys.stdout.flush()
        print(failure.text, file=sys.stderr, flush=True)
        if "TORCHELASTIC_ERROR_FILE" in os.environ:  # for torchrun's closing summary
            get_error_handler().record_exception(RuntimeError(failure.text.splitlines()[-1]))
        time.sleep(linger)
        os._exit(failure.status)  # an orderly exit could wait for ever on the other ranks

    def report(error: BaseException, board: FailureBoard | None) -> None:
        failure = Failure.of(error, place.rank)
        if board is not None:
            fallback = threading.Timer(10 * POLL_SECONDS, leave, [failure])  # if the store froze
            fallback.start()
            failure = board.post(failure)
            fallback.cancel()
        leave(failure, 3 * POLL_SECONDS)

    print(f"Joining as rank {place.rank} of {place.world_size} at {place.url}.", file=sys.stderr)
    _run(task, place, report, partial(leave, linger=2 * POLL_SECONDS))


def _run(
    task: Task,
    place: Place,
    report: Callable[[BaseException, FailureBoard | None], None],
    on_peer_failure: Callable[[Failure], None] | None,
) -> None:
    bind_forks_to_parent()
    board = None
    try:
        meeting = dist.rendezvous(place.url, place.rank, place.world_size, timeout=task.timeout)
        # torchrun keeps its store when it restarts the ranks.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"d2_syncbn/{attempt}", next(meeting)[0])
        store.set_timeout(task.timeout)
        if on_peer_failure is not None:
            board = FailureBoard(store, on_peer_failure)
        _join(task, place, store)
        try:
            task.main_func(*task.args)
        except SystemExit as request:
            if request.code:
                raise
    except BaseException as error:
        report(error, board)
    if board is not None:
        board.close(place.rank, place.world_size)
    # gloo's threads end only with the last reference to their group, and one that frees a tensor
    # while Python shuts down aborts the process.
    forget_groups()
    gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()


def _join(task: Task, place: Place, store: dist.Store) -> None:
    if task.device == "cuda":
        gpus = torch.cuda.device_count()
        if 1 < gpus <= place.local_rank:
            raise InputError(f"This machine has {gpus} GPUs. Start at most {gpus} ranks on it.")
        torch.cuda.set_device(place.local_rank if gpus > 1 else 0)  # SLURM can bind one to a task
    dist.init_process_group(
        "nccl" if task.device == "cuda" else "gloo",
        store=dist.PrefixStore("world", store),
        rank=place.rank,
        world_size=place.world_size,
        timeout=task.timeout,
    )
    current_job().timeout = task.timeout
    set_local_group(new_sync_group(ranks=ranks_by_machine(place.machine)))
