"""What a launcher does about memory. This does not import torch."""

import re
import sys
from contextlib import suppress
from pathlib import Path

from ..errors import InputError

SPARE = 256 << 20  # the bytes that are left to the rest of the machine

# The files of a control group's limit and usage, and its count of the cache that it can drop.
_VERSION_2 = ("memory.max", "memory.current", "inactive_file")
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def gib(size: float) -> str:
    return f"{size / 2**30:.3g} GiB"


def _field(path: Path, name: str) -> int:
    """The number after ``name`` in one of the kernel's tables."""
    return int(re.findall(rf"^{name}:?\s+(\d+)", path.read_text(), re.MULTILINE)[0])


def _left_in_containers(root: Path) -> list[int]:
    """What each control group around this process may still take."""
    left = []
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit, usage, cache = _VERSION_1 if controllers else _VERSION_2
        for group in (Path(name), *Path(name).parents):
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            with suppress(OSError, ValueError):  # it is not mounted here, or has no limit
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                left.append(free + _field(folder / "memory.stat", cache))
    return left


def available(root: Path = Path("/")) -> int:
    """The bytes that can be taken before the kernel kills a process, here or in this container."""
    if sys.platform != "linux":
        return sys.maxsize
    table = root / "proc/meminfo"
    of_machine = 1024 * (_field(table, "MemAvailable") + _field(table, "SwapFree"))
    return min([of_machine, *_left_in_containers(root)])


def require(size: int, purpose: str) -> None:
    """Refuse to take ``size`` bytes if they would leave the host with too little."""
    left = available()
    if left - size < SPARE:
        raise InputError(
            f"The host's memory is too small for {purpose}: {gib(left)} is left on this machine or "
            f"in its container, and at least {gib(size + SPARE)} is needed. Give the job more "
            "memory or more GPUs, or use fewer loader workers, mixed precision or recomputation."
        )


def check_not_exhausted(ranks: int) -> None:
    """Raise before the kernel has to kill something. Offloading has its own, earlier check."""
    require(-SPARE // 2, f"{ranks} ranks")
