"""What a command's optimizers have done, as its processes report it and as `run` prints it."""

import hashlib
import json
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..core.memory.host import gib

_PRECISE_BN = "precise_bn"


class StepReport(NamedTuple):
    rank: int
    world_size: int
    digest: str  # of the parameters
    steps: int  # only --steps counts them and measures the rest
    seconds: float | None  # of a step, if there were two
    gpu_bytes: int

    def write(self, folder: str) -> None:
        path = Path(folder, uuid.uuid4().hex)
        with suppress(FileNotFoundError):  # `run` has ended, and left this process running
            path.write_text(json.dumps(self))
            os.replace(path, path.with_suffix(".json"))


def note_precise_bn(folder: str) -> None:
    with suppress(FileNotFoundError):
        Path(folder, _PRECISE_BN).touch()


def has_run_precise_bn(folder: str) -> bool:
    return Path(folder, _PRECISE_BN).exists()


def read_reports(folder: str) -> list[StepReport]:
    return [StepReport(*json.loads(path.read_text())) for path in Path(folder).glob("*.json")]


def fingerprint_line(reports: Sequence[StepReport]) -> str:
    listed = sorted((report.rank, report.digest) for report in reports)
    fingerprint = hashlib.sha256(repr(listed).encode()).hexdigest()[:12]
    return f"The fingerprint of the parameters of {len(reports)} rank(s) is {fingerprint}."


def cost_line(reports: Sequence[StepReport], host_bytes: int) -> str:
    steps = max(report.steps for report in reports)
    times = [report.seconds for report in reports if report.seconds is not None]
    time = f"{max(times):.3g} s a step" if times else "too few to time"
    on_gpu = gib(max(report.gpu_bytes for report in reports))
    return (
        f"Took {steps} step(s), {time}. The peak of memory was {on_gpu} on a GPU and "
        f"{gib(host_bytes)} on the host."
    )
