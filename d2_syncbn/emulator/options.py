"""What the user asked of ``d2-syncbn run``. It reaches each process through the environment."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

VARIABLE = "D2_SYNCBN_RUN"
SITE = Path(__file__).resolve().parent / "site"
VISIBLE = "CUDA_VISIBLE_DEVICES"
# The value that we last gave that variable, and the command's own value that it stands for.
TRANSLATED = "D2_SYNCBN_RUN_GPUS"


def visible_gpus(real: Iterable[str], shown: str | None) -> dict[str, str]:
    """The environment of a process that uses the GPUs ``real`` and has asked for ``shown``."""
    # CUDA stops at the -1, which tells our value from one that the command sets later.
    value = ",".join([*real, "-1"])
    return {VISIBLE: value, TRANSLATED: json.dumps([value, shown])}


def asked_gpus() -> str | None:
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


@cache
def current_options() -> Options:
    return Options(**json.loads(os.environ[VARIABLE]))
