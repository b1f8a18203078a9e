"""./run gpu-check: run all that needs a GPU, and write one Markdown report to send to us.

core-tests, sharing-tests and trainer-tests run the GPU tests, over NCCL when each rank of a test
has its own GPU, and otherwise gloo.

layer times our layer beside nn.SyncBatchNorm, as one of two ranks in torch's fake process group, so
without communication. head times the C4 head on detectron2's path and on that of the CPU.

step-shared, step-parked, step-turns and step-accumulated give the time, memory and host syncs of
the VOC recipe's step with AMP and RECOMPUTE: as 8 virtual ranks on the whole GPU, in 16 GiB of it,
with local BN in 12 GiB, and as plain accumulation.

repeat, repeat-crowded and repeat-capped take 200 steps of 2 virtual ranks with the multi-scale
loader under DETERMINISTIC, the second in 6 GiB, and the third also with CUDNN_CONV_WSCAP_DBG.
Their fingerprints should be equal.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

LIMIT_SECONDS = 470
_TEST = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "--disable-warnings"]
_RECIPE = "from benchmarks import gpu_recipe; gpu_recipe."
_SLOW_FOLDERS = ("tests/core/emulator", "tests/core/memory")
_WITHOUT_SLOW = [word for folder in _SLOW_FOLDERS for word in ("--ignore", folder)]
# Each part is a process of its own, so that its failure or its memory cannot affect another. The
# most telling come first.
PARTS = {
    "core-tests": [*_TEST, "tests/core", *_WITHOUT_SLOW],
    "repeat": ["-c", _RECIPE + "repeat('free', {tiny})"],
    "repeat-crowded": ["-c", _RECIPE + "repeat('crowded', {tiny})"],
    "step-parked": ["-c", _RECIPE + "time_step('offloaded', {tiny})"],
    "sharing-tests": [*_TEST, *_SLOW_FOLDERS],
    "trainer-tests": [*_TEST, "--ignore", "tests/core"],
    "step-shared": ["-c", _RECIPE + "time_step('shared', {tiny})"],
    "layer": ["-c", "from benchmarks import gpu_layer; gpu_layer.run(None, tiny={tiny})"],
    "head": ["-c", "from benchmarks import c4_head; c4_head.on_gpu({tiny})"],
    "repeat-capped": ["-c", _RECIPE + "repeat('capped', {tiny})"],
    "step-turns": ["-c", _RECIPE + "time_step('turns', {tiny})"],
    "step-accumulated": ["-c", _RECIPE + "time_step('accumulated', {tiny})"],
}


def run_part(name: str, words: list[str], limit: float = LIMIT_SECONDS) -> tuple[bool, str]:
    """Whether the part succeeded, and its section of the report."""
    start = time.monotonic()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, *words], text=True, start_new_session=True, **pipes)
    try:
        process.communicate(timeout=limit)
        verdict = f"failed with status {process.returncode}" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        verdict = "was stopped at its time limit"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    output, errors = process.communicate()
    tables, other = (output, errors) if output.startswith("\n###") else ("", output + errors)
    text = f"## {name}\n\nIt {verdict} after {time.monotonic() - start:.0f} s.\n{tables}\n"
    return verdict == "passed", text + "".join(f"    {x}\n" for x in other.splitlines()[-80:])


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--output-dir", type=Path, default="output/gpu-check")
    parser.add_argument("--tiny", action="store_true", help="check the parts' code on the CPU")
    args = parser.parse_args()
    unknown = set(args.parts) - PARTS.keys()
    if unknown:
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("no GPU is available; set D2_SYNCBN_PYTHON to a Python whose torch has CUDA")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    device = "the CPU, at a tiny size" if args.tiny else torch.cuda.get_device_name()
    software = f"torch {torch.__version__}, CUDA {torch.version.cuda}"
    head = (
        f"# d2_syncbn on {device}\n\nThis is {software}, cuDNN {torch.backends.cudnn.version()}.\n"
    )
    report = args.output_dir / "report.md"
    failed = []
    for name in args.parts or PARTS:
        print(f"Running {name}.", flush=True)
        passed, section = run_part(name, [word.format(tiny=args.tiny) for word in PARTS[name]])
        failed += [] if passed else [name]
        (args.output_dir / f"{name}.txt").write_text(section, "utf-8")
        files = filter(Path.exists, (args.output_dir / f"{part}.txt" for part in PARTS))
        report.write_text("\n".join([head, *(file.read_text("utf-8") for file in files)]), "utf-8")
    print(f"Wrote {report}.", f"These parts failed: {', '.join(failed)}." if failed else "")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
