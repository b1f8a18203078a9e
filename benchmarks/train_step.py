"""The time of a training step, and what its SyncBN layers send."""

import argparse
import itertools
import math
from collections import Counter
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import build_optimizer
from detectron2.utils.events import EventStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from d2_syncbn.core.batch_norm.kinds import live_bn_layers
from d2_syncbn.core.comm.collectives import sum_over
from d2_syncbn.engine.parallel import parallelize
from d2_syncbn.engine.step import Step

from .common import (
    Timing,
    changed,
    detector,
    first_batches,
    interleaved,
    on_ranks,
    profiled,
    show,
    voc_recipe,
)

# Assumptions of the estimate, not measurements: a tree all-reduce, and 8 GPUs to a machine.
HOP_SECONDS = 10e-6
NETWORK_BYTES_PER_SECOND = 12.5e9
GPUS_PER_MACHINE = 8
IN_STEP = "unsynced BN, ranks kept in step"


class _Traffic(TorchDispatchMode):
    """Counts collectives, and the bytes that this rank puts into them."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            sent = [leaf for leaf in tree_leaves(args) if hasattr(leaf, "nbytes")][-1]
            self.counts.update(collectives=1, bytes=sent.nbytes)
        return func(*args, **(kwargs or {}))


def _keep_in_step(model: torch.nn.Module) -> None:
    """Have the ranks meet wherever a synced layer would: the least that any SyncBN can cost."""

    def meet(tensor: torch.Tensor) -> None:
        sum_over(tensor.new_zeros(1), None)

    def after_forward(layer: torch.nn.Module, args: Any, output: torch.Tensor) -> None:
        meet(output)
        output.register_hook(meet)

    for layer in live_bn_layers(model).values():
        layer.register_forward_hook(after_forward)


def _measure(cfg: CfgNode) -> dict[str, tuple[Timing, int, int, str]]:
    stock = changed(cfg, "MODEL.SYNC_BN.ENABLED", False)
    configs = {"ours": cfg, "naiveSyncBN": stock}
    configs["unsynced BN"] = configs[IN_STEP] = changed(stock, "MODEL.RESNETS.NORM", "BN")
    if cfg.MODEL.DEVICE == "cuda":
        configs["nn.SyncBatchNorm"] = changed(stock, "MODEL.RESNETS.NORM", "SyncBN")
    batch = first_batches(cfg, 1)[0]
    steps = {}
    traffic = {}
    with EventStorage():
        for name, variant in configs.items():
            model = detector(variant)
            if name == IN_STEP:
                _keep_in_step(model)
            with _Traffic() as mode:
                sum(model(batch).values()).backward()
            traffic[name] = (mode.counts["collectives"], mode.counts["bytes"])
            optimizer = build_optimizer(changed(variant, "SOLVER.BASE_LR", 1e-5), model)
            step = Step(parallelize(model, "DDP"), itertools.repeat(batch), optimizer, None)
            steps[name] = step.run_step
        times = interleaved(steps, rounds=21)
        return {name: (t, *traffic[name], profiled(steps[name])) for name, t in times.items()}


def run(args: argparse.Namespace) -> None:
    results = on_ranks(args.ranks, args.device, _measure, voc_recipe(args, (384,), rois=32))
    ours, collectives, size, _ = results["ours"]
    rows = [
        [name, f"{t.median:.2f}", t.over(ours), count, f"{sent:,}", profile]
        for name, (t, count, sent, profile) in results.items()
    ]
    headers = ["norm", "s a step", "time over ours", "BN collectives", "bytes a rank", "spends"]
    show(f"A training step of R50-C4 on {args.ranks} ranks", headers, rows)

    rows = []
    for gpus in (64, 512):
        hops = 2 * math.log2(gpus / GPUS_PER_MACHINE)
        seconds = collectives * hops * HOP_SECONDS + 2 * size / NETWORK_BYTES_PER_SECOND
        rows.append([gpus, f"{hops:.0f}", f"{seconds * 1e3:.1f}"])
    show("Estimate: what Node groups save", ["GPUs", "network hops", "ms a step"], rows)
