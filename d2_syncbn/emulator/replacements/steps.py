"""Watching a process's optimizers, for the fingerprint and for --steps."""

import hashlib
import itertools
import multiprocessing.util
import os
import statistics
import sys
import threading
import time
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...core.state.values import bytes_of
from ..options import Options
from ..report import StepReport

_SAMPLE_SECONDS = 0.02


class _Steps:
    """The fingerprint is of the newest optimizer, and of those that have stepped since it began."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._pid = 0
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._groups: dict[int, list[dict[str, Any]]] = {}  # which outlive their optimizers
        self._ends: list[float] = []  # when each step of the busiest optimizer ended
        self._place = 0, 1  # the rank, and the number of ranks
        self._gpu_bytes = 0

    def after_step(self, optimizer: Any, *args: Any) -> None:
        if not self._pid:
            self._pid = os.getpid()
            # Unlike atexit's, these also run at the end of a process that multiprocessing forked.
            multiprocessing.util.Finalize(None, self._report, exitpriority=0)
        if optimizer not in self._counts:
            self._groups.clear()
        self._groups[id(optimizer)] = optimizer.param_groups
        count = self._counts.get(optimizer, 0) + 1
        self._counts[optimizer] = count
        if dist.is_initialized():
            self._place = dist.get_rank(), dist.get_world_size()
        if self._options.steps and count > len(self._ends):
            self._measure()
            if count == self._options.steps:
                self._stop()

    def _parameters(self) -> list[Tensor]:
        groups = itertools.chain(*self._groups.values())
        parameters = [parameter for group in groups for parameter in group["params"]]
        return [p.to_local() if hasattr(p, "to_local") else p for p in parameters]

    def _measure(self) -> None:
        with torch._C.DisableTorchFunction():
            device = self._parameters()[0].device
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            self._gpu_bytes = max(self._gpu_bytes, torch.cuda.max_memory_reserved(device))
            if not self._ends:
                self._sample(device)
                threading.Thread(target=self._keep_sampling, args=[device], daemon=True).start()
        self._ends.append(time.perf_counter())

    def _sample(self, device: torch.device) -> None:
        free, total = torch.cuda.mem_get_info(device)
        self._gpu_bytes = max(self._gpu_bytes, total - free)

    def _keep_sampling(self, device: torch.device) -> None:
        while self._groups:
            self._sample(device)
            time.sleep(_SAMPLE_SECONDS)

    def _report(self) -> None:
        digest = hashlib.sha256()
        with torch._C.DisableTorchFunction():
            parameters = self._parameters()
            self._groups.clear()
            for parameter in parameters:
                digest.update(bytes_of(parameter))
        times = [end - start for start, end in itertools.pairwise(self._ends)]
        seconds = statistics.median(times) if times else None
        report = StepReport(
            *self._place, digest.hexdigest(), len(self._ends), seconds, self._gpu_bytes
        )
        report.write(self._options.reports)

    def _stop(self) -> None:
        """Wait to be killed with all the others, so that none sees a peer go, or saves."""
        sys.stdout.flush()
        sys.stderr.flush()
        self._report()
        threading.Event().wait()


def watch_optimizers(options: Options) -> None:
    register_optimizer_step_post_hook(_Steps(options).after_step)
