"""What fits one card: 8 ranks at full size, on a simulated GPU that leaves large values out.

The allocations, the turns and the parking are the real ones. No large kernel runs, and the
detectors' proposals and losses, which depend on values, are left out.
"""

import argparse
import os
import sys
import warnings
from contextlib import suppress
from functools import partial
from importlib.resources import files
from typing import Any

import torch
import torchvision
from detectron2.structures import Boxes
from detectron2.utils import comm
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from d2_syncbn import update_bn_stats
from d2_syncbn.core.batch_norm import paths
from d2_syncbn.core.batch_norm.fused import Fused
from d2_syncbn.core.memory.sharing import current_card
from d2_syncbn.core.repeatable.table import deterministic_kernels
from d2_syncbn.engine.parallel import parallelize
from d2_syncbn.launcher.failure import RankError
from d2_syncbn.modeling.build import build_model
from d2_syncbn.modeling.recompute import recompute_blocks

from .common import load_config, on_ranks, on_simulated_gpus, show
from .gpu_cost import DryKernels

RANKS = 8
GIB = 2**30
CONTEXT_GIB = 0.45
STEPS = 3


class _EveryLayer(nn.Module):
    """A Faster R-CNN on fixed boxes."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> Tensor:
        heads = self.detector.roi_heads
        proposer = self.detector.proposal_generator
        features = self.detector.backbone(images)
        outputs = proposer.rpn_head([features[name] for name in proposer.in_features])
        count = heads.batch_size_per_image if self.training else proposer.post_nms_topk[False]
        sides = 2 ** torch.linspace(5, 9.6, count)
        boxes = [Boxes((sides[:, None] * torch.tensor([0, 0, 1, 1])).cuda())] * len(images)
        if hasattr(heads, "res5"):
            x = heads._shared_roi_transform([features["res4"]], boxes).mean((2, 3))
        else:
            levels = [features[name] for name in heads.box_in_features]
            x = heads.box_head(heads.box_pooler(levels, boxes))
        return sum(
            output.float().sum() for output in tree_leaves([outputs, heads.box_predictor(x)])
        )


def _voc(recompute: bool) -> nn.Module:
    model = build_model(load_config("pascal_voc_R_50_C4_24k.yaml"))
    if recompute:
        recompute_blocks(model)
    return _EveryLayer(model)


def _fpn() -> nn.Module:
    path = files("detectron2") / "model_zoo/configs/COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"
    cfg = load_config(str(path))
    return _EveryLayer(build_model(cfg))


# How to build the model, a rank's batch, whether it has mixed precision, and the cards' GiB.
WORKS = {
    "VOC recipe, AMP, `RECOMPUTE`": (partial(_voc, True), (2, 3, 800, 1200), True, (80, 16, 12)),
    "VOC recipe, AMP": (partial(_voc, False), (2, 3, 800, 1200), True, (80, 16)),
    "Faster R-CNN R50-FPN": (_fpn, (2, 3, 800, 1344), False, (80, 12, 8)),
    "ResNet-50 classifier": (torchvision.models.resnet50, (32, 3, 224, 224), False, (80, 12, 8)),
}


@deterministic_kernels()
def _figures(name: str) -> list[int]:
    """Of all ranks: the bytes on the host, and the last step's copied bytes and emptied caches."""
    from simulated_device import counters

    warnings.simplefilter("ignore")  # PreciseBN finds no values
    build, shape, amp, _ = WORKS[name]
    for dtype in (torch.float16, torch.float32):  # our layer takes the memory of its kernels
        paths.chosen[torch.device("cuda", 0), dtype] = Fused(DryKernels(lambda args: None))
    model = build().cuda()
    wrapped = parallelize(model, "DDP", virtual=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    parking = current_card().parking
    for _ in range(STEPS):
        copied = parking.copied
        emptied = counters()["emptied"]
        with torch.autocast("cuda", enabled=amp, cache_enabled=False):
            loss = wrapped(torch.empty(shape, device="cuda")).float().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    last_step = parking.copied - copied, counters()["emptied"] - emptied
    if name.startswith("VOC"):
        update_bn_stats(
            model, [shape] * 2, 2, forward=lambda m, s: m(torch.empty(s, device="cuda"))
        )
    with torch.no_grad():
        for _ in range(2):
            model.eval()(torch.empty(1, *shape[1:], device="cuda"))
    on_host, copied, emptied = zip(*comm.all_gather((parking.most_parked, *last_step)))
    return [sum(on_host), sum(copied), max(emptied)]


def _row(name: str, card: int) -> list[Any]:
    from simulated_device import peaks

    file = f"{os.environ['FIT_FOLDER']}/cards"
    with suppress(FileNotFoundError):
        os.remove(file)
    os.environ["SIMULATED_CUDA_CARDS"] = file
    os.environ["SIMULATED_CUDA_GIB"] = str(card - RANKS * CONTEXT_GIB)
    try:
        on_host, copied, emptied = on_ranks(1, "cuda", _figures, name, num_ranks=RANKS)
    except RankError as error:
        if "OutOfMemoryError" not in str(error):
            raise
        return [name, card, "does not fit"]
    used = peaks(file)[0] / GIB + RANKS * CONTEXT_GIB
    return [name, card, *(f"{size:.1f}" for size in (used, on_host / GIB, copied / GIB)), emptied]


def main(cases: list[tuple[str, int]]) -> None:
    os.environ["SIMULATED_CUDA_DRY"] = "1"
    rows = []
    for name, card in cases:
        rows.append(_row(name, card))
        print(*rows[-1], file=sys.stderr, flush=True)
    headers = ["work", "card, GiB", "used", "parked on the host", "copied in a step"]
    show(f"{RANKS} ranks on one card", [*headers, "caches that a rank empties in a step"], rows)


def run(args: argparse.Namespace) -> None:
    os.environ["FIT_FOLDER"] = str(args.output_dir)
    cases = [(name, card) for name, (*_, cards) in WORKS.items() for card in cards]
    on_simulated_gpus(1, "-c", f"from benchmarks import fit; fit.main({cases})")
