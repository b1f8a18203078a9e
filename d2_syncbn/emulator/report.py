"""What a command's optimizers have done, as its processes report it and as `run` prints it."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ..core.errors import InputError, format_list
from ..core.memory.host import gib

_PRECISE_BN = "precise_bn"


@dataclass
class StepReport:
    """One process's steps and fingerprint, written at its first step and again at its end."""

    pid: int
    started: float
    rank: int | None = None  # None without a process group
    world_size: int = 1
    digest: str = ""  # of the parameters and buffers, if a step was applied
    idle_optimizers: tuple[str, ...] = ()  # the classes of those that have applied none
    steps: int = 0  # only --steps counts them and measures the next two
    seconds: float | None = None  # of a step, if there were two
    gpu_bytes: int = 0
    status: int | None = None  # None if it is running or was killed
    ended: float | None = None

    def _path(self, folder: str) -> Path:
        return Path(folder, f"{self.pid}-{round(1e6 * self.started)}")

    def status_path(self, folder: str) -> Path:
        """The file whose last byte is the process's exit status."""
        return self._path(folder).with_suffix(".status")

    def write(self, folder: str) -> None:
        path = self._path(folder)
        with suppress(FileNotFoundError):  # `run` has ended, and left this process running
            path.write_text(json.dumps(asdict(self)))
            os.replace(path, path.with_suffix(".json"))


def read_reports(folder: str) -> list[StepReport]:
    reports = [StepReport(**json.loads(path.read_text())) for path in Path(folder).glob("*.json")]
    for report in reports:
        path = report.status_path(folder)
        with suppress(FileNotFoundError, IndexError):
            report.status = path.read_bytes()[-1]
            report.ended = path.stat().st_mtime
    return reports


def note_precise_bn(folder: str) -> None:
    with suppress(FileNotFoundError):
        Path(folder, _PRECISE_BN).touch()


def has_run_precise_bn(folder: str) -> bool:
    return Path(folder, _PRECISE_BN).exists()


def finished_reports(
    reports: Sequence[StepReport], running_pids: Sequence[int]
) -> list[StepReport]:
    """The reports of the processes that ended well, or none if one's end is unknown.

    It raises `InputError` if a process has failed without a restart, even if the command exits 0.
    """
    finished = [report for report in reports if report.status == 0]

    def was_restarted(failed: StepReport) -> bool:
        end = failed.ended or failed.started
        return any(later.rank == failed.rank and later.started > end for later in finished)

    lost = [report for report in reports if report.status != 0 and not was_restarted(report)]
    failed = [r for r in lost if r.status or (r.rank is not None and r.pid not in running_pids)]
    if failed:
        names = [f"process {r.pid}" if r.rank is None else f"rank {r.rank}" for r in failed]
        raise InputError(
            f"The command has exited with status 0, but {format_list(sorted(names))} failed in "
            "training, so there is no fingerprint. Look for that error above."
        )
    return [] if lost else finished


def fingerprint_lines(reports: Sequence[StepReport]) -> list[str]:
    lines = []
    idle = sorted({name for report in reports for name in report.idle_optimizers})
    if idle:
        lines.append(
            f"An optimizer ({format_list(idle)}) has not applied a step, so the fingerprint says "
            "nothing of its training. A gradient scaler skips its first steps, and --steps may be "
            "too low."
        )
    listed = sorted((report.rank or 0, report.digest) for report in reports if report.digest)
    if listed:
        fingerprint = hashlib.sha256(repr(listed).encode()).hexdigest()[:12]
        ranks = "1 rank" if len(listed) == 1 else f"{len(listed)} ranks"
        lines.append(f"The fingerprint of the parameters and buffers of {ranks} is {fingerprint}.")
    return lines


def cost_line(reports: Sequence[StepReport], host_bytes: int) -> str:
    steps = max(report.steps for report in reports)
    times = [report.seconds for report in reports if report.seconds is not None]
    time = f"{max(times):.3g} s a step" if times else "too few to time"
    on_gpu = gib(max(report.gpu_bytes for report in reports))
    return (
        f"Took {steps} step(s), {time}. The peak of memory was {on_gpu} on a GPU and "
        f"{gib(host_bytes)} on the host."
    )
