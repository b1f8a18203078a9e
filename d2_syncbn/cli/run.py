"""d2-syncbn run. This process does not import torch."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from importlib.util import find_spec

from ..core.errors import InputError
from ..emulator.command import run_command
from ..emulator.options import SITE, VARIABLE, VISIBLE, Options, initial_visible_devices


def _real_gpus(visible: str | None) -> list[str]:
    if find_spec("torch") is None:
        raise InputError("d2-syncbn run needs torch. Install it beside the command's own packages.")
    code = "import torch; print(torch.cuda.device_count())"
    answer = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if answer.returncode:
        raise InputError(f"torch cannot count the GPUs: {answer.stderr.strip()[-300:]}")
    count = int(answer.stdout.split()[-1])
    return [str(n) for n in range(count)] if visible is None else visible.split(",")[:count]


def _environment(options: Options) -> dict[str, str]:
    env = {**os.environ, VISIBLE: initial_visible_devices(options.ranks)}
    env[VARIABLE] = json.dumps(asdict(options))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), env.get("PYTHONPATH")]))
    if options.seed is not None:
        env.setdefault("PYTHONHASHSEED", str(options.seed % 2**32))
    if options.steps:  # multiprocessing cleans up after the killed processes, and would say so
        quiet = "ignore:resource_tracker:UserWarning"
        env["PYTHONWARNINGS"] = ",".join(filter(None, [env.get("PYTHONWARNINGS"), quiet]))
    # torchrun's default too. A CPU's rounding depends on the number of threads.
    env.setdefault("OMP_NUM_THREADS", "1")
    return env


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise InputError("There is no command to run. Put it after `--`.")
    if sys.platform != "linux":
        raise InputError("d2-syncbn run needs Linux, to keep track of the command's processes.")
    if VARIABLE in os.environ:
        raise InputError("This is already a process of `d2-syncbn run`. Leave out one of the two.")
    gpus = _real_gpus(os.environ.get(VISIBLE))[: args.num_ranks]
    flags = args.num_ranks, args.seed, args.deterministic, args.precise_bn, args.steps
    options = Options(*flags, gpus, tempfile.mkdtemp(prefix="d2_syncbn-"))
    where = {0: "the CPU", 1: "1 GPU"}.get(len(gpus), f"{len(gpus)} GPUs")
    print(f"Emulating {args.num_ranks} GPUs on {where}.", file=sys.stderr)
    return run_command(words, _environment(options), options)
