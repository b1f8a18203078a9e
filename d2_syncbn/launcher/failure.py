"""How a rank ends: its failure, or a stop signal that waits until the run can resume."""

import json
import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

from ..core.errors import InputError, PeerError, VirtualRanksRequested
from ..core.memory.out_of_memory import add_out_of_memory_advice

REQUEUE_STATUS = 75  # EX_TEMPFAIL of sysexits.h
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Preempted(SystemExit):
    """The run was told to stop, and its progress is on disk."""

    def __init__(self, message: str) -> None:
        super().__init__(REQUEUE_STATUS)
        self.message = message


class RankError(RuntimeError):
    """A rank of a launched job failed. The message ends with the first cause and its rank."""


class FailureSource(IntEnum):
    """How a failure is known. The lowest is taken as the first cause, and time breaks ties."""

    SILENT_DEATH = 0  # the launcher saw the rank's process end
    ERROR_THEN_DEATH = 1  # as when NCCL aborts a rank after a CUDA error
    AGREED = 2  # all machines take this as the first failure
    ERROR = 3
    ECHO = 4  # the rank was told of another rank's error


@dataclass(frozen=True)
class Failure:
    """Why one rank ended, in a form that can be sent to the launcher and to other machines."""

    rank: int
    summary: str  # the line that the job's output ends with
    trace: str = ""
    cause: str = ""  # the rank's own error, if it raised one
    status: int = 1
    source: int = FailureSource.ERROR
    when: float = field(default_factory=time.time)
    processes: int = 0  # how many ranks the job asks to be started again with

    @property
    def text(self) -> str:
        return f"{self.trace}\n{self.summary}" if self.trace else self.summary

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        if isinstance(error, Preempted):
            return cls(rank, error.message, status=REQUEUE_STATUS)
        if isinstance(error, VirtualRanksRequested):
            return cls(rank, f"Error: {error}", processes=error.count)
        source = FailureSource.ECHO if isinstance(error, PeerError) else FailureSource.ERROR
        if isinstance(error, InputError):
            cause = message_of(error)
            return cls(rank, f"Error on rank {rank}: {cause}", cause=cause, source=source)
        add_out_of_memory_advice(error)
        status = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
        cause = f"{type(error).__name__}: {' '.join(message_of(error).split())}"
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in cause:
            cause += (
                " This machine's memory cannot hold that. Lower the images' size or the batch, and "
                "check the config for a size that is far too large."
            )
        hook = vars(error).get("d2_syncbn_hook")
        if hook:
            cause += f" (in the hook {hook})"
        trace = "".join(traceback.format_exception(error))
        return cls(rank, f"Rank {rank} failed first, with {cause}", trace, cause, status, source)

    @classmethod
    def of_exit(cls, status: int, rank: int) -> "Failure":
        """The end of a process that reported nothing. A negative status is a signal's number."""
        if -status in STOP_SIGNALS:
            text = "Stopped by a signal outside training. Checkpoints on disk are unchanged."
            return cls(rank, text, status=REQUEUE_STATUS, source=FailureSource.SILENT_DEATH)
        if status > 0:
            text = f"it exited with status {status}."
        else:
            names = {number.value: number.name for number in signal.Signals}
            text = f"it was killed by {names.get(-status, f'signal {-status}')}."
        if status == -signal.SIGKILL:
            text += " If nobody sent that, the machine ran out of memory."
        if status == -signal.SIGABRT:
            text += " The library that aborted it, such as NCCL, printed its reason above."
        return cls(rank, f"Rank {rank} failed first: {text}", source=FailureSource.SILENT_DEATH)


def message_of(error: BaseException) -> str:
    """``str(error)``, without the traceback that a DataLoader adds to an error of its worker."""
    message = str(error).strip()
    name = type(error).__name__
    if message.startswith(f"Caught {name} in DataLoader worker process"):
        # The last line that starts with the class's name, which may have its module in front.
        return re.split(rf"^[\w.]*{name}: ", message, flags=re.MULTILINE)[-1]
    return message


def write_torchrun_error_file(summary: str) -> None:
    """Give torchrun, if it started this process, the cause for its closing summary."""
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if path:
        with suppress(OSError):
            Path(path).write_text(json.dumps({"message": summary, "timestamp": int(time.time())}))


def other_errors(first: Failure, failures: Iterable[Failure]) -> str:
    """A line for each error that differs from the first cause, so that none is dropped."""
    lines = {}
    for failure in failures:
        if failure.source != FailureSource.ECHO and failure.cause not in ("", first.cause):
            lines[failure.cause] = f"Rank {failure.rank} also failed, with {failure.cause}\n"
    return "".join(lines.values())


@contextmanager
def signal_handler(signals: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install a signal handler for a while. Python allows that only in the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in signals if is_main}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


class StopRequest:
    """Remembers a SIGTERM, a SIGUSR1 or a first Ctrl-C until the run can stop without loss."""

    def __init__(self) -> None:
        self.requested = False  # in this process; other ranks may not have been asked yet
        self._all_saved = False

    def listening(self) -> AbstractContextManager[None]:
        """Catch the stop signals inside this block."""
        signals = list(STOP_SIGNALS)
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # else our launcher has it
            signals.append(signal.SIGINT)
        return signal_handler(signals, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if self.requested and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.requested = True
        self.set_all_saved(self._all_saved)

    def set_all_saved(self, all_saved: bool) -> None:
        """Note whether all progress is on disk. While it is, a signal stops the run at once."""
        self._all_saved = all_saved
        if all_saved and self.requested:
            self._all_saved = False
            raise Preempted("Stopped by a signal. All training is saved; continue with --resume.")
