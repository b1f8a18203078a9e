"""Looking at a command's processes through /proc, and ending them."""

import os
import re
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .options import SITE

_SECONDS_TO_SAVE = 30


def _read(pid: int, name: str) -> str:
    """A file of the process in /proc, which is empty if the process has just ended."""
    with suppress(OSError):
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
    return ""


def descendants(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            children += map(int, _read(pid, f"task/{thread}/children").split())
    return children + [below for child in children for below in descendants(child)]


def has_torch(pid: int) -> bool:
    return "libtorch_python" in _read(pid, "maps")


def sees_real_gpus(pid: int) -> bool:
    """Whether the process has imported torch without our sitecustomize, and sees the real GPUs."""
    maps = _read(pid, "maps")
    # The mark is looked for twice, since a map that changes while it is read may lack a line.
    return "libtorch_python" in maps and str(SITE) not in maps and _lacks_mark(pid)


def _lacks_mark(pid: int) -> bool:
    maps = _read(pid, "maps")
    return "[stack]" in maps and "libtorch_python" in maps and str(SITE) not in maps


def cpu_seconds(pid: int) -> float:
    fields = _read(pid, "stat").rpartition(") ")[2].split()
    return sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")


def host_memory_bytes(pids: Iterable[int]) -> int:
    """The processes' resident memory together. Pages that several share count once."""
    tables = "".join(_read(pid, "smaps_rollup") for pid in pids)
    return 1024 * sum(map(int, re.findall(r"^Pss:\s+(\d+)", tables, re.MULTILINE)))


def signal_all(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def reap() -> dict[int, int]:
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


def kill_all() -> None:
    """End all descendants so that none sees another go, apart from what cleans up after them."""
    found = descendants(os.getpid())
    doomed = [pid for pid in found if "resource_tracker" not in _read(pid, "cmdline")]
    signal_all(doomed, signal.SIGSTOP)
    signal_all(reversed(doomed), signal.SIGKILL)  # children first, or they would hear of it
    terminate_all()


def terminate_all() -> None:
    """Ask all descendants to end, give them time to save, and then kill them."""
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    asked: set[int] = set()
    while True:
        time.sleep(0.05)  # helpers such as multiprocessing's resource tracker end by themselves
        reap()
        left = set(descendants(os.getpid()))
        if not left:
            return
        if time.monotonic() > deadline:
            signal_all(left, signal.SIGKILL)
        signal_all(left - asked, signal.SIGTERM)
        asked |= left
