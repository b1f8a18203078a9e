"""What SOLVER.RECOMPUTE costs in time. `fit` shows what it saves."""

import argparse
from typing import Any

from detectron2.config import CfgNode
from detectron2.solver import build_optimizer
from detectron2.utils.events import EventStorage

from d2_syncbn.engine.parallel import parallelize
from d2_syncbn.modeling.recompute import recompute_blocks

from .common import (
    Timing,
    changed,
    detector,
    first_batches,
    interleaved,
    on_ranks,
    voc_recipe,
)
from .report import show


def _step_times(cfg: CfgNode) -> dict[str, Timing]:
    batch = first_batches(cfg, 1)[0]

    def stepper(recompute: bool) -> Any:
        model = detector(cfg)
        if recompute:
            recompute_blocks(model)
        wrapped = parallelize(model, "DDP")
        optimizer = build_optimizer(changed(cfg, "SOLVER.BASE_LR", 1e-5), model)

        def step() -> None:
            optimizer.zero_grad()
            sum(wrapped(batch).values()).backward()
            optimizer.step()

        return step

    with EventStorage():
        return interleaved({"off": stepper(False), "on": stepper(True)}, rounds=5)


def run(args: argparse.Namespace) -> None:
    t = on_ranks(args.ranks, args.device, _step_times, voc_recipe(args, (384,), rois=32))
    row = [*(f"{timing.median:.2f}" for timing in t.values()), t["on"].over(t["off"])]
    show("Seconds for a step of R50-C4", ["plain", "RECOMPUTE", "ratio"], [row])
