"""What the user asked of ``d2-syncbn run``. It reaches each process through the environment."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from ..core.memory.host import free_by_the_page

VARIABLE = "D2_SYNCBN_RUN"
SITE = Path(__file__).resolve().parent / "site"
VISIBLE = "CUDA_VISIBLE_DEVICES"
# The value that we last gave that variable, and the number of GPUs that it stands for.
TRANSLATED = "D2_SYNCBN_RUN_GPUS"


def visible_gpus(real: Iterable[str], shown: int) -> dict[str, str]:
    """The environment of a process that uses the GPUs ``real``, and believes in ``shown`` GPUs."""
    # CUDA stops at the -1, which tells our value from one that the command sets later.
    value = ",".join([*real, "-1"])
    return {VISIBLE: value, TRANSLATED: json.dumps([value, shown])}


@dataclass(frozen=True)
class RunRequest:
    """The flags, and the machine's GPUs.

    Attributes:
        gpus: how CUDA_VISIBLE_DEVICES names each of the real GPUs that the command may use.
    """

    ranks: int
    seed: int | None
    deterministic: bool
    precise_bn: bool
    gpus: list[str]

    @classmethod
    def of_environment(cls) -> "RunRequest":
        return cls(**json.loads(os.environ[VARIABLE]))

    def environment(self) -> dict[str, str]:
        """The command's environment variables."""
        env = dict(os.environ)
        env[VARIABLE] = json.dumps(asdict(self))
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), env.get("PYTHONPATH")]))
        if VISIBLE in env:
            env |= visible_gpus(self.gpus, self.ranks)
        if len(self.gpus) < self.ranks:
            free_by_the_page(env)
        if self.seed is not None:
            env.setdefault("PYTHONHASHSEED", str(self.seed % 2**32))
        if self.deterministic:
            env["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        # torchrun's default too. A CPU's rounding depends on the number of threads.
        env.setdefault("OMP_NUM_THREADS", "1")
        return env
