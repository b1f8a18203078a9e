"""Stopping at a point from which the run can resume."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .failure import STOP_SIGNALS, Preempted


@contextmanager
def handling(signals: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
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
        self._requested = False
        self._all_saved = False

    @property
    def requested(self) -> bool:
        """Whether this process was asked to stop. Other ranks may not have been yet."""
        return self._requested

    def listening(self) -> AbstractContextManager[None]:
        signals = list(STOP_SIGNALS)
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # else our launcher has it
            signals.append(signal.SIGINT)
        return handling(signals, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._requested and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._requested = True
        self.set_all_saved(self._all_saved)

    def set_all_saved(self, all_saved: bool) -> None:
        """Say whether all training is on disk. While it is, a request raises `Preempted`."""
        self._all_saved = all_saved
        if all_saved and self._requested:
            self._all_saved = False
            raise Preempted("Stopped by a signal. All training is saved; continue with --resume.")
