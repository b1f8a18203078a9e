"""Kill a run at 20 seeded random moments, resume it each time, and compare its end."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from detectron2.engine import HookBase
from torch.utils._pytree import tree_leaves

from d2_syncbn import SyncBNTrainer
from d2_syncbn.cli.common import start_here
from d2_syncbn.cli.demo.shapes import draw_dataset
from d2_syncbn.engine.saving.folder import METRICS, STEPS, read_rows
from d2_syncbn.engine.saving.rank_state import digest

from .common import load_config, show

KILLS = 20
ITERATIONS = 40
# The number of virtual ranks, and the numbers of devices. On GPUs, those that the machine has.
WAYS = {"4 virtual ranks on 1 to 4 devices": (4, range(1, 5)), "2 real ranks": (0, [2])}


class Shrink(HookBase):
    """A user's hook. It has state, reads the loss, and changes the model after the checkpointer."""

    total = 0.0

    def after_step(self) -> None:
        self.total += self.trainer.storage.latest()["total_loss"][0]
        with torch.no_grad():
            next(self.trainer.model.parameters()).mul_(1 - 0.01 / (1 + self.total))

    def state_dict(self) -> dict[str, float]:
        return {"total": self.total}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.total = state["total"]


def _train(output: str, device: str, virtual_ranks: int) -> None:
    cfg = load_config("demo_R_50_C4_narrow.yaml", ["OUTPUT_DIR", output, "MODEL.DEVICE", device])
    cfg.DATASETS.VOC.ROOT = str(Path(output).with_name("data"))
    cfg.DATASETS.update(TRAIN=("train",), TEST=("test",))
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 3
    cfg.DATALOADER.NUM_WORKERS = 1
    cfg.SOLVER.update(MAX_ITER=ITERATIONS, CHECKPOINT_PERIOD=1, MAX_CHECKPOINTS=2, EMA_DECAY=0.9)
    cfg.SOLVER.update(VIRTUAL_RANKS=virtual_ranks, DETERMINISTIC=device == "cuda")
    cfg.TEST.update(EVAL_PERIOD=6, VAL_LOSS=True, BEST_METRIC="val/total_loss")
    cfg.TEST.PRECISE_BN.NUM_ITER = 2
    trainer = SyncBNTrainer(cfg)
    trainer.register_hooks([Shrink()])
    trainer.resume_or_load()
    trainer.train()


def _start(output: Path, *words: object) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "benchmarks.soak", *map(str, (output, *words))]
    with output.with_suffix(".log").open("ab") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)


def _result(process: subprocess.Popen[bytes], output: Path) -> Any:
    if process.wait():
        sys.exit(output.with_suffix(".log").read_text()[-5000:])
    final, best = (torch.load(output / f"model_{name}.pth") for name in ("final", "best"))
    scores = [
        (row["val/total_loss"], row["bbox/AP"])
        for row in read_rows(output / METRICS)
        if "bbox/AP" in row
    ]
    parts = final["model"], final["trainer"]["_trainer"], final["trainer"]["hooks"], best["model"]
    return [digest(leaf) for leaf in tree_leaves(parts)], scores, read_rows(output / STEPS)


def _soak(folder: Path, device: str, virtual_ranks: int, counts: Any) -> list[str]:
    rng = random.Random(virtual_ranks)
    moments = []
    calm = folder / f"calm{virtual_ranks}"
    killed = folder / f"killed{virtual_ranks}"
    expected = _result(_start(calm, device, virtual_ranks, 2), calm)
    for number in range(KILLS):
        goal = (number * ITERATIONS + rng.randrange(ITERATIONS)) // KILLS + 1
        process = _start(killed, device, virtual_ranks, rng.choice(counts))
        start = time.time()
        while process.poll() is None and not (
            len(read_rows(killed / STEPS)) >= goal and (killed / STEPS).stat().st_mtime > start
        ):
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.8))
        if process.poll() is None:
            send = rng.choice([os.kill, os.killpg])  # the launcher alone, or all of its processes
            send(process.pid, rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
            process.wait()
            moments.append(len(read_rows(killed / STEPS)))
    actual = _result(_start(killed, device, virtual_ranks, rng.choice(counts)), killed)
    return [
        str(len(moments)),
        " ".join(map(str, moments)),
        "identical" if actual == expected else "DIFFERS",
    ]


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        draw_dataset(Path(folder, "data"), {"train": 22, "test": 4})
        rows = [[name, *_soak(Path(folder), args.device, *way)] for name, way in WAYS.items()]
    show("Soak", ["ranks", "kills", "steps done at each", "checkpoints, scores and losses"], rows)
    if any(row[-1] != "identical" for row in rows):
        sys.exit(1)


if __name__ == "__main__":
    output, device = sys.argv[1:3]
    count, devices = map(int, sys.argv[3:])
    if device == "cuda":
        devices = min(devices, torch.cuda.device_count())
    start_here(_train, (output, device, count), devices, device, virtual_ranks=count or 2)
