"""Running the user's command, passing signals on to it, and seeing it to its end."""

import ctypes
import os
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from ..core.errors import InputError, format_list
from ..core.memory import host
from . import processes
from .options import Options
from .report import (
    StepReport,
    cost_line,
    fingerprint_lines,
    finished_reports,
    has_run_precise_bn,
    read_reports,
)

_PR_SET_CHILD_SUBREAPER = 36
_SI_KERNEL = 0x80
_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_PASSED_ON |= {signal.SIGUSR1, signal.SIGUSR2}
_POLL_SECONDS = 0.25
_QUIET_SECONDS = 3.0  # background processes that use next to no processor for so long are idle
_START_SECONDS = 60.0  # a background job has imported torch by then
_STRAGGLER_SECONDS = 60.0  # under --steps, for ranks that take fewer steps than the others


class _CommandEnded(Exception):
    """The first process of `run` has been killed, or the command has taken its steps."""


def _next_signal() -> signal.struct_siginfo | None:
    """A signal that is to be passed on. It returns early when a child has ended."""
    received = signal.sigtimedwait({*_PASSED_ON, signal.SIGCHLD}, _POLL_SECONDS)
    return received if received and received.si_signo in _PASSED_ON else None


class _CommandSupervisor:
    """A second process runs the command, so that even a SIGKILL of the first leaves nothing."""

    def __init__(self, options: Options, front: int) -> None:
        self._options = options
        self._front = front
        self._host_bytes = 0
        self._first_report: float | None = None

    def _running(self) -> list[int]:
        """The command's live processes. It raises if the command must end now."""
        options = self._options
        if os.getppid() != self._front:
            raise _CommandEnded
        pids = processes.descendants(os.getpid())
        if any(map(processes.sees_real_gpus, pids)):
            raise InputError(
                "A Python of the command has imported torch without `d2-syncbn run`, and would see "
                "the real GPUs. Start it without -I, -E and -S, and let it keep the old "
                "PYTHONPATH, as in PYTHONPATH=.:$PYTHONPATH."
            )
        if len(options.gpus) < options.ranks:
            host.check_not_exhausted(options.ranks)
        if options.steps:
            self._host_bytes = max(self._host_bytes, processes.host_memory_bytes(pids))
            if self._has_taken_steps():
                raise _CommandEnded
        return pids

    def _stopped_reports(self) -> list[StepReport]:
        """The reports of the processes that have taken their --steps."""
        reports = read_reports(self._options.reports)
        return [report for report in reports if report.steps == self._options.steps]

    def _has_taken_steps(self) -> bool:
        options = self._options
        reports = self._stopped_reports()
        if not reports:
            return False
        self._first_report = self._first_report or time.monotonic()
        is_late = time.monotonic() > self._first_report + _STRAGGLER_SECONDS
        return is_late or len(reports) >= min(reports[0].world_size, options.ranks)

    def _wait_for(self, child: int) -> int:
        while True:
            received = _next_signal()
            status = processes.reap().get(child)
            if status is not None:
                return status
            if received is not None:
                processes.signal_all([child], received.si_signo)
            self._running()

    def _wait_for_background(self) -> int:
        """Wait for a job that the command has left running, and not for a server that idles."""
        start = busy_at = time.monotonic()
        used: dict[int, float] = {}
        while True:
            processes.reap()
            pids = self._running()
            now = time.monotonic()
            if not pids:
                return 0
            for pid in pids:
                seconds = processes.cpu_seconds(pid)
                may_be_job = now < start + _START_SECONDS or processes.has_torch(pid)
                if may_be_job and seconds > used.setdefault(pid, seconds) + _QUIET_SECONDS / 10:
                    used[pid] = seconds
                    busy_at = now
            if now > busy_at + _QUIET_SECONDS:
                print(
                    f"The command has left the processes {format_list(pids)} running.",
                    file=sys.stderr,
                )
                return 0
            received = _next_signal()
            if received is not None:
                return 128 + received.si_signo

    def _supervise(self, child: int) -> int:
        try:
            status = self._wait_for(child) or self._wait_for_background()
        except InputError:
            processes.kill_all()
            raise
        except _CommandEnded:
            if os.getppid() == self._front:
                processes.kill_all()
                return 0
            status = 1
        if status:
            processes.terminate_all()
        return status

    def _print_results(self) -> None:
        reports = self._stopped_reports()
        if not reports:
            running = processes.descendants(os.getpid())
            reports = finished_reports(read_reports(self._options.reports), running)
        if self._options.steps and not any(report.steps for report in reports):
            raise InputError(
                "The command has ended without a step that a torch.optim optimizer applied, so "
                "--steps has nothing to report. Give it a command that trains."
            )
        if self._options.precise_bn and not has_run_precise_bn(self._options.reports):
            print(
                "--precise-bn had no effect, since the command never ran detectron2's PreciseBN "
                "hook. That needs TEST.PRECISE_BN.ENABLED, BN layers that are not frozen, and a "
                "run that reaches an evaluation or its end.",
                file=sys.stderr,
            )
        if self._options.steps:
            print(cost_line(reports, self._host_bytes), file=sys.stderr)
        for line in fingerprint_lines(reports):
            print(line, file=sys.stderr)

    def run(self, command: Sequence[str], env: dict[str, str]) -> NoReturn:
        status = 1
        try:
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
            # The command stays in the terminal's process group, whose kill must spare the guard.
            group = os.getpgrp()
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
            os.setpgid(0, 0)
            child = _spawn(command, env, group)
            status = 127 if child is None else self._supervise(child)
            if status == 0:
                self._print_results()
        except InputError as error:
            print(f"Error: {error}", file=sys.stderr)
            status = 1
        finally:
            shutil.rmtree(self._options.reports, ignore_errors=True)
            sys.stderr.flush()
            os._exit(status)


def _spawn(command: Sequence[str], env: dict[str, str], group: int) -> int | None:
    defaults = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores these, and children would too
    try:
        return os.posix_spawnp(
            command[0], list(command), env, setpgroup=group, setsigmask=(), setsigdef=defaults
        )
    except OSError as error:
        print(
            f"Error: {command[0]} cannot be started ({error.strerror}). Check it.", file=sys.stderr
        )
        return None


def run_command(command: Sequence[str], env: dict[str, str], options: Options) -> int:
    """Run ``command`` to its end, and return its exit status."""
    front = os.getpid()
    sys.stdout.flush()
    sys.stderr.flush()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    try:
        guard = os.fork()
        if guard == 0:
            _CommandSupervisor(options, front).run(command, env)
        while True:
            received = _next_signal()
            status = processes.reap().get(guard)
            if status is not None:
                return status
            # A terminal's Ctrl-C comes from the kernel, and has reached the command already.
            if received is not None and received.si_code != _SI_KERNEL:
                processes.signal_all([guard], received.si_signo)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
