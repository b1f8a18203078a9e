"""Running the user's command, passing signals on to it, and ending all that it has started."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from .request import SITE

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SI_KERNEL = 0x80
_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_PASSED_ON |= {signal.SIGUSR1, signal.SIGUSR2}
_POLL_SECONDS = 0.5
_SECONDS_TO_SAVE = 30


def _descendants(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):  # it has just ended
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            children += map(int, listing.read_text().split())
    return children + [below for child in children for below in _descendants(child)]


def _signal_all(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _reap() -> dict[int, int]:
    """The exit status of each child that has ended. That of a signal is 128 and its number."""
    ended = {}
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                break
            code = os.waitstatus_to_exitcode(status)
            ended[pid] = code if code >= 0 else 128 - code
    return ended


def _wait_for(child: int, is_sound: Callable[[], bool]) -> int:
    """Pass signals on until the child ends, and return its status."""
    while is_sound():
        received = signal.sigtimedwait({*_PASSED_ON, signal.SIGCHLD}, _POLL_SECONDS)
        ended = _reap()
        if child in ended:
            return ended[child]
        # A terminal's Ctrl-C comes from the kernel, and has reached the child already.
        if received and received.si_signo in _PASSED_ON and received.si_code != _SI_KERNEL:
            _signal_all([child], received.si_signo)
    return 1


def _has_escaped(pid: int) -> bool:
    """Whether the process has loaded torch without us."""
    with suppress(OSError):
        environment = Path(f"/proc/{pid}/environ").read_bytes()
        # A process that has set its title has overwritten this copy of its environment.
        is_readable = b"D2_SYNCBN_RUN=" in environment
        if is_readable and os.fsencode(SITE) not in environment:
            return b"libtorch_python" in Path(f"/proc/{pid}/maps").read_bytes()
    return False


def _all_have_our_site() -> bool:
    if any(map(_has_escaped, _descendants(os.getpid()))):
        print(
            "Error: the command has replaced PYTHONPATH, so its torch would see the real GPUs. Let "
            "it keep the old value, as in PYTHONPATH=.:$PYTHONPATH.",
            file=sys.stderr,
        )
        return False
    return True


def _end_the_rest() -> None:
    """Orphans are this process's children, so none is missed. They get some time to save."""
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    asked: set[int] = set()
    while True:
        time.sleep(0.05)  # helpers such as multiprocessing's resource tracker end by themselves
        _reap()
        left = set(_descendants(os.getpid()))
        if not left:
            return
        if time.monotonic() > deadline:
            _signal_all(list(left), signal.SIGKILL)
        _signal_all(list(left - asked), signal.SIGTERM)
        asked |= left


def _guard(command: Sequence[str], env: dict[str, str], front: int) -> NoReturn:
    """A second process runs the command, so that even a SIGKILL of the first leaves nothing."""
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    status = 127
    try:
        defaults = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores these, and children would too
        child = os.posix_spawnp(command[0], list(command), env, setsigmask=(), setsigdef=defaults)
        status = _wait_for(child, lambda: os.getppid() == front and _all_have_our_site())
        _end_the_rest()
    except OSError as error:
        print(
            f"Error: {command[0]} cannot be started ({error.strerror}). Check it.", file=sys.stderr
        )
    finally:
        sys.stderr.flush()
        os._exit(status)


def run_command(command: Sequence[str], env: dict[str, str]) -> int:
    """Run ``command`` to its end, and return its exit status."""
    front = os.getpid()
    sys.stdout.flush()
    sys.stderr.flush()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    try:
        guard = os.fork()
        if guard == 0:
            _guard(command, env, front)
        return _wait_for(guard, lambda: True)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
