"""Kill a run at 20 seeded random moments, resume it on another rank count, and compare its end."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten

from d2_syncbn.cli.demo.shapes import draw_dataset

from .common import show

KILLS, VIRTUAL_RANKS = 20, 4


def _start(args: argparse.Namespace, data: Path, output: Path, ranks: int) -> subprocess.Popen[str]:
    """Return once the run is training, since a kill during its imports would prove little."""
    options = {
        "OUTPUT_DIR": output,
        "MODEL.DEVICE": args.device,
        "DATASETS.VOC.ROOT": data,
        "DATASETS.TRAIN": "('train',)",
        "DATASETS.TEST": "('test',)",
        "MODEL.ROI_HEADS.NUM_CLASSES": 3,
        "DATALOADER.NUM_WORKERS": 1,
        "SOLVER.VIRTUAL_RANKS": VIRTUAL_RANKS,
        "SOLVER.DETERMINISTIC": args.device == "cuda",
        "SOLVER.MAX_ITER": 40,
        "SOLVER.CHECKPOINT_PERIOD": 1,
        "TEST.EVAL_PERIOD": 6,
        "TEST.PRECISE_BN.NUM_ITER": 2,
    }
    command = [sys.executable, "-u", "-m", "d2_syncbn", "train", "--resume"]
    command += ["--num-gpus", str(ranks), "--config-file", "demo_R_50_C4_narrow.yaml"]
    command += [str(word) for option in options.items() for word in option]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )
    lines = []
    for line in process.stdout:
        lines.append(line)
        if "Starting training from iteration" in line:
            process.first_iteration = line.split()[-1]
            return process
    sys.exit("".join(lines[-30:]))


def _finish(process: subprocess.Popen[str], output: Path) -> tuple[list, object]:
    text, _ = process.communicate()
    if process.returncode:
        sys.exit(text)
    return tree_flatten(torch.load(output / "model_final.pth", weights_only=True))


def run(args: argparse.Namespace) -> None:
    rng, starts = random.Random(0), []
    counts, ranks = range(1, VIRTUAL_RANKS + 1), 2
    with tempfile.TemporaryDirectory() as folder:
        data, calm, killed = (Path(folder, name) for name in ("data", "calm", "killed"))
        draw_dataset(data, {"train": 22, "test": 4})
        expected, layout = _finish(_start(args, data, calm, ranks), calm)
        for _ in range(KILLS):
            ranks = rng.choice([count for count in counts if count != ranks])
            process = _start(args, data, killed, ranks)
            starts.append(f"{process.first_iteration} ({ranks})")
            time.sleep(rng.uniform(0, 4))
            send = rng.choice([os.kill, os.killpg])  # the launcher alone, or all of its processes
            send(process.pid, rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
            process.communicate()
        actual, actual_layout = _finish(
            _start(args, data, killed, ranks % VIRTUAL_RANKS + 1), killed
        )
    same = layout == actual_layout and all(
        torch.equal(a, b) if torch.is_tensor(a) else a == b for a, b in zip(actual, expected)
    )
    headers = ["kills", "first iteration (and ranks) of the killed runs", "final checkpoint"]
    show("Soak", headers, [[KILLS, " ".join(starts), "identical" if same else "DIFFERS"]])
    if not same:
        sys.exit(1)
