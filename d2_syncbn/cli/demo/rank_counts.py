"""The demo's second part: one config on two rank counts, without and with virtual ranks."""

import os
import tempfile

import torch
from detectron2.config import CfgNode
from tabulate import tabulate

from ...engine.checkpoint import fingerprint
from ..common import start_ranks
from ..logs import RunLog
from .hooks import QuietTrainer

_STEPS = 6


def _train(cfg: CfgNode) -> None:
    RunLog(console=False)
    QuietTrainer(cfg).train()


def compare_rank_counts(cfg: CfgNode, ranks: int) -> None:
    cfg = cfg.clone()
    cfg.SOLVER.MAX_ITER, cfg.DATASETS.TEST = min(cfg.SOLVER.MAX_ITER, _STEPS), ()
    print(f"2. The weights' fingerprint after {cfg.SOLVER.MAX_ITER} steps", flush=True)
    rows = {count: [f"{count}" if count else "0 (off)"] for count in (0, ranks)}
    with tempfile.TemporaryDirectory() as folder:
        # One rank runs in this process, which must not fork once it has computed anything.
        runs = [(processes, count) for processes in (ranks, 1) for count in rows]
        for processes, count in runs:
            cfg.SOLVER.VIRTUAL_RANKS = count
            cfg.OUTPUT_DIR = os.path.join(folder, f"{processes}_{count}")
            start_ranks(_train, (cfg,), "cpu", ranks=processes)
        for processes, count in reversed(runs):
            path = os.path.join(folder, f"{processes}_{count}", "model_final.pth")
            rows[count].append(fingerprint(torch.load(path, weights_only=True)["model"]))
    table = [[*row, "the same" if row[1] == row[2] else "different"] for row in rows.values()]
    headers = ["SOLVER.VIRTUAL_RANKS", "on 1 rank", f"on {ranks} ranks", "weights"]
    print(f"\n{tabulate(table, headers, 'github', disable_numparse=True)}")
