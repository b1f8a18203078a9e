"""Watching a process's optimizers and its end, for the fingerprint and for --steps."""

import ctypes
import itertools
import multiprocessing.util
import os
import signal
import statistics
import sys
import threading
import time
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..options import Options
from ..report import StepReport
from .fingerprint import Fingerprint, parameters_of
from .patching import replace

_SAMPLE_SECONDS = 0.02


def _record_exit_status(path: Path) -> None:
    """Have the C library write this process's exit status to a file, as atexit cannot."""
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    file = libc.fopen(os.fsencode(path), b"ae")
    if file:
        libc.on_exit(libc.fputc, ctypes.c_void_p(file))


def _was_applied(optimizer: Any) -> bool:
    """Whether the step changed the weights. A fused optimizer is called for skipped steps too."""
    found_inf = getattr(optimizer, "found_inf", None)
    return found_inf is None or not found_inf.item()


class _Steps:
    """The steps of one process, from its first one on."""

    def __init__(self, options: Options, optimizers: WeakSet[Any]) -> None:
        self._options = options
        self._optimizers = optimizers
        self._counts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._fingerprint = Fingerprint()
        self._has_applied = False
        self._has_reported = False
        self._ends: list[float] = []  # when each step of the busiest optimizer ended
        self.report = StepReport(os.getpid(), time.time())
        self._note_rank()
        self.report.write(options.reports)
        _record_exit_status(self.report.status_path(options.reports))
        # Unlike atexit's, these also run at the end of a process that multiprocessing forked.
        multiprocessing.util.Finalize(None, self.finish, exitpriority=0)

    def _note_rank(self) -> None:
        if dist.is_initialized():
            self.report.rank = dist.get_rank()
            self.report.world_size = dist.get_world_size()

    def after_step(self, optimizer: Any) -> None:
        count = self._counts.get(optimizer, 0) + 1
        is_counted = self._options.steps or count == 1  # to ask waits for the GPU
        if is_counted and not _was_applied(optimizer):
            return
        self._counts[optimizer] = count
        self._has_applied = True
        self._fingerprint.note_step(optimizer)
        self._note_rank()
        if self._options.steps and count > len(self._ends):
            self._measure(parameters_of(optimizer.param_groups)[0].device)
            if count == self._options.steps:
                self._stop()

    def _measure(self, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            self._note_memory(torch.cuda.max_memory_reserved(device))
            if not self._ends:
                self._sample(device)
                threading.Thread(target=self._keep_sampling, args=[device], daemon=True).start()
        self._ends.append(time.perf_counter())

    def _note_memory(self, size: int) -> None:
        self.report.gpu_bytes = max(self.report.gpu_bytes, size)

    def _sample(self, device: torch.device) -> None:
        free, total = torch.cuda.mem_get_info(device)
        self._note_memory(total - free)

    def _keep_sampling(self, device: torch.device) -> None:
        while not self._has_reported:
            self._sample(device)
            time.sleep(_SAMPLE_SECONDS)

    def _idle_optimizers(self) -> tuple[str, ...]:
        """The optimizers that have parameters of their own and have taken no step."""
        stepped = {id(p) for known in self._counts for p in parameters_of(known.param_groups)}
        return tuple(
            type(optimizer).__name__
            for optimizer in self._optimizers
            if not stepped.issuperset(map(id, parameters_of(optimizer.param_groups)))
        )

    def finish(self) -> None:
        if self._has_reported:
            return
        self._has_reported = True
        report = self.report
        if self._has_applied:
            with torch._C.DisableTorchFunction():
                report.digest = self._fingerprint.finish()
        times = [end - start for start, end in itertools.pairwise(self._ends)]
        report.seconds = statistics.median(times) if times else None
        report.steps = len(self._ends)
        report.idle_optimizers = self._idle_optimizers()
        report.write(self._options.reports)

    def _stop(self) -> None:
        """Wait to be killed with all the others, so that none sees a peer go, or saves."""
        for number in signal.valid_signals():  # Python could do this only in its main thread
            ctypes.CDLL(None).signal(number, ctypes.c_void_p(signal.SIG_IGN))
        sys.stdout.flush()
        sys.stderr.flush()
        self.finish()
        threading.Event().wait()


def watch_optimizers(options: Options) -> None:
    optimizers: WeakSet[Any] = WeakSet()
    by_process: dict[int, _Steps] = {}  # a fork has steps of its own

    @replace(Optimizer, "add_param_group")
    def add_group(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        optimizers.add(optimizer)

    def after_step(optimizer: Any, *args: Any) -> None:
        if os.getpid() not in by_process:
            by_process[os.getpid()] = _Steps(options, optimizers)
        with torch._C.DisableTorchFunction():
            by_process[os.getpid()].after_step(optimizer)

    @replace(os, "_exit")
    def exit_at_once(original: Any, status: int) -> None:
        try:
            steps = by_process.get(os.getpid())
            if steps is not None:
                if status == 0:
                    steps.finish()
                steps.report.status_path(options.reports).write_bytes(bytes([status % 256]))
        finally:
            original(status)

    register_optimizer_step_post_hook(after_step)
