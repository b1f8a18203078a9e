"""d2-syncbn run. This process does not import torch."""

import argparse
import os
import subprocess
import sys
from importlib.util import find_spec

from ..core.errors import InputError
from ..runner.command import run_command
from ..runner.request import VARIABLE, VISIBLE, RunRequest


def _real_gpus(visible: str | None) -> list[str]:
    if find_spec("torch") is None:
        raise InputError("d2-syncbn run needs torch. Install it beside the command's own packages.")
    code = "import torch; print(torch.cuda.device_count())"
    answer = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if answer.returncode:
        raise InputError(f"torch cannot count the GPUs: {answer.stderr.strip()[-300:]}")
    count = int(answer.stdout.split()[-1])
    return [str(n) for n in range(count)] if visible is None else visible.split(",")[:count]


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise InputError("There is no command to run. Put it after `--`.")
    if sys.platform != "linux":
        raise InputError("d2-syncbn run needs Linux, to keep track of the command's processes.")
    if VARIABLE in os.environ:
        raise InputError("This is already a process of `d2-syncbn run`. Leave out one of the two.")
    gpus = _real_gpus(os.environ.get(VISIBLE))
    request = RunRequest(args.num_ranks, args.seed, args.deterministic, args.precise_bn, gpus)
    where = f"{len(gpus)} real one(s)" if gpus else "the CPU"
    print(f"Running as if this machine had {args.num_ranks} GPUs, on {where}.", file=sys.stderr)
    return run_command(words, request.environment())
