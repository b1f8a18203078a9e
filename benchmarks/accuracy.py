"""How far each way of recomputing BN statistics is from the truth, on a real detector."""

import argparse
from typing import Any

import fvcore.nn.precise_bn
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from d2_syncbn import DistributedPreciseBN, audit_bn
from d2_syncbn.cli.demo.hooks import InputReference

from .common import changed, detector, first_batches, on_ranks, peer, show, voc_recipe


def _measure(cfg: CfgNode) -> list[list[Any]]:
    model = detector(cfg)
    batches = first_batches(cfg, 10)
    ranks = comm.get_world_size()
    distribute_bn = peer("timm.utils", "timm").distribute_bn
    methods = {
        "ours": DistributedPreciseBN(0, model, batches, len(batches)).update_stats,
        "torch's swa_utils.update_bn": lambda: torch.optim.swa_utils.update_bn(
            [(batch,) for batch in batches], model
        ),
        "fvcore": lambda: fvcore.nn.precise_bn.update_bn_stats(model, batches, len(batches)),
    }
    rows = []

    def add_row(name: str, reference: InputReference) -> None:
        audit = audit_bn(model)
        errors = reference.errors().values()
        worst = [max(audit.max_spread), max(e[0] for e in errors), max(e[1] for e in errors)]
        differing = f"{len(audit.spread)} of {audit.num_layers}"
        rows.append([ranks, name, differing, *(f"{v:.1e}" if v else "0" for v in worst)])

    for name, method in methods.items():
        reference = InputReference(model)
        torch.manual_seed(comm.get_rank())
        with EventStorage(), reference.watching():
            method()
        add_row(name, reference)
    distribute_bn(model, ranks, reduce=True)
    add_row("fvcore, then timm's distribute_bn", reference)
    return rows


def run(args: argparse.Namespace) -> None:
    peer("timm.utils", "timm")
    cfg = voc_recipe(args, (96, 128, 160), rois=4)
    rows = []
    for ranks in (2, 8):
        if args.device == "cpu" or ranks <= torch.cuda.device_count():
            sized = changed(cfg, "SOLVER.IMS_PER_BATCH", 2 * ranks)
            rows += on_ranks(ranks, args.device, _measure, sized)
    headers = ["ranks", "method", "layers that differ", "spread", "mean error", "variance error"]
    show("Accuracy beside the peers", headers, rows)
