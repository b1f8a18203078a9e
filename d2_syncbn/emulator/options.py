"""What the user asked of ``d2-syncbn run``. It reaches each process through the environment."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

VARIABLE = "D2_SYNCBN_RUN"
SITE = Path(__file__).resolve().parent / "site"
VISIBLE = "CUDA_VISIBLE_DEVICES"
# The value that we last gave that variable, and the command's own value that it stands for.
TRANSLATED = "D2_SYNCBN_RUN_GPUS"


def real_visible_devices(real: Iterable[str]) -> str:
    """CUDA_VISIBLE_DEVICES for the real GPUs. A last -1, which CUDA ignores, marks it as ours."""
    return ",".join([*real, "-1"])


def initial_visible_devices(count: int) -> str:
    """CUDA_VISIBLE_DEVICES as the command first sees it."""
    return ",".join(map(str, range(count)))


def requested_visible_devices() -> str | None:
    """CUDA_VISIBLE_DEVICES as the command has set it."""
    ours, shown = json.loads(os.environ.get(TRANSLATED, "[null, null]"))
    value = os.environ.get(VISIBLE)
    return shown if value == ours else value


@dataclass(frozen=True)
class Options:
    """The flags, and the machine's GPUs.

    Attributes:
        gpus: how CUDA_VISIBLE_DEVICES names each of the real GPUs that the command may use.
        reports: the folder in which its processes leave their `StepReport`.
    """

    ranks: int
    seed: int | None
    deterministic: bool
    precise_bn: bool
    steps: int | None
    gpus: list[str]
    reports: str


class Choice(NamedTuple):
    virtual_count: int  # how many GPUs the command sees
    real: list[str]  # those that stand for them


def choose_gpus(options: Options, asked: str | None) -> Choice:
    """Follow the command's CUDA_VISIBLE_DEVICES.

    ``os.environ`` keeps the command's value, and the C library, which CUDA asks, gets ours.
    """
    indices = []
    for word in (initial_visible_devices(options.ranks) if asked is None else asked).split(","):
        if not word.strip().isdigit() or int(word) >= options.ranks:
            break  # as CUDA does
        indices.append(int(word))
    gpus = options.gpus
    real = list(dict.fromkeys(gpus[number % len(gpus)] for number in indices if gpus))
    os.environ[TRANSLATED] = json.dumps([real_visible_devices(real), asked])
    if asked is None:
        os.environ.pop(VISIBLE, None)
    else:
        os.environ[VISIBLE] = asked
    os.putenv(VISIBLE, real_visible_devices(real))
    return Choice(len(indices), real)


@cache
def current_options() -> Options:
    return Options(**json.loads(os.environ[VARIABLE]))
