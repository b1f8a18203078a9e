"""Making a process end when the one that started it does."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from functools import cache

_PR_SET_PDEATHSIG = 1


def exit_with_parent(parent: int) -> None:
    """Have Linux kill this process when its parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # the parent has died already
        os._exit(1)


@cache
def bind_forks_to_parent() -> None:
    """Have Linux kill loader workers when their rank dies, however it dies."""
    parent: int | None = None

    def before() -> None:
        nonlocal parent
        # The signal comes when the forking thread ends, so only the main thread's forks get it.
        parent = os.getpid() if threading.current_thread() is threading.main_thread() else None

    def in_child() -> None:
        if parent is not None:
            exit_with_parent(parent)

    if sys.platform == "linux":
        os.register_at_fork(before=before, after_in_child=in_child)


def bind_to_launcher() -> None:
    """Make this process end when its launcher does."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    if sys.platform == "linux":
        exit_with_parent(os.getppid())  # which is the launcher, or a fork server that dies with it
        if not launcher.is_alive():
            os._exit(1)
        return

    def watch_launcher() -> None:
        launcher.join()
        os._exit(1)

    threading.Thread(target=watch_launcher, daemon=True).start()
