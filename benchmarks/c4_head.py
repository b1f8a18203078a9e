"""MoCo's VOC recipe at its real size, beside detectron2's hook, layer and head."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import hooks
from detectron2.modeling.roi_heads import Res5ROIHeads
from detectron2.structures import Boxes
from detectron2.utils.events import EventStorage

from d2_syncbn import DistributedPreciseBN
from d2_syncbn.modeling.roi_heads import transform_lazily

from .common import changed, detector, first_batches, interleaved, on_ranks, peak_mib, show
from .common import voc_recipe as recipe

ROUNDS = 2


def stock_detector(cfg: CfgNode) -> torch.nn.Module:
    model = detector(changed(cfg, "MODEL.SYNC_BN.ENABLED", False))
    if isinstance(model.roi_heads, Res5ROIHeads):
        model.roi_heads.__class__ = Res5ROIHeads  # it keeps its extra norm
    return model


def _precise_bn(hook: type, model: Any, batch: list[Any]) -> None:
    hook(0, model.train(), [batch], 1).update_stats()


def _step(model: Any, batch: list[Any]) -> None:
    model.train().zero_grad()
    with EventStorage():
        sum(model(batch).values()).backward()


def _boxes(count: int, height: int, width: int) -> Boxes:
    """Their sides run from 32 pixels to the image's."""
    generator = torch.Generator().manual_seed(0)
    size = torch.tensor([width, height])
    sides = 32 * (size / 32) ** torch.rand(count, 2, generator=generator)
    corners = torch.rand(count, 2, generator=generator) * (size - sides)
    return Boxes(torch.cat([corners, corners + sides], 1))


@torch.no_grad()
def _inference(model: Any, batch: list[Any]) -> None:
    """An untrained RPN leaves too few proposals, so the head gets 1,000 drawn ones."""
    images = model.eval().preprocess_image(batch)
    features = model.backbone(images.tensor)
    [proposals], _ = model.proposal_generator(images, features)
    boxes = _boxes(1000, *proposals.image_size).to(model.device)
    model.roi_heads(images, features, [type(proposals)(proposals.image_size, proposal_boxes=boxes)])


def _rows(cfg: CfgNode) -> list[list[str]]:
    ours = detector(cfg)
    stock = stock_detector(cfg)
    [batch] = first_batches(cfg, 1)
    works: dict[str, tuple[Callable[..., None], Callable[..., None]]] = {
        "PreciseBN": (
            partial(_precise_bn, DistributedPreciseBN),
            partial(_precise_bn, hooks.PreciseBN),
        ),
        "a training step": (_step, _step),
        "inference": (_inference, _inference),
    }
    rows = []
    for name, (with_ours, with_stock) in works.items():
        both = {"ours": partial(with_ours, ours, batch), "stock": partial(with_stock, stock, batch)}
        peaks = [peak_mib(work, cfg.MODEL.DEVICE) for work in both.values()]  # which warms them up
        times = interleaved(both, ROUNDS, warm_up=False)
        seconds = " / ".join(f"{timing.median:.1f}" for timing in times.values())
        memory = " / ".join(f"{peak:.0f}" for peak in peaks)
        rows.append([name, seconds, times["stock"].over(times["ours"]), memory])
    return rows


def run(args: argparse.Namespace) -> None:
    cfg = changed(recipe(args, (640,), rois=512), "SOLVER.IMS_PER_BATCH", args.ranks)
    headers = ["work", "s: ours / stock", "speed", "peak MiB: ours / stock"]
    show(f"R50-C4 on {args.ranks} ranks", headers, on_ranks(args.ranks, args.device, _rows, cfg))


def on_gpu(tiny: bool) -> None:
    """For gpu-check: the head's two paths, of which a GPU runs detectron2's."""
    from d2_syncbn.modeling.build import build_model

    from .common import load_config

    cfg = load_config("demo_R_50_C4_narrow.yaml" if tiny else "pascal_voc_R_50_C4_24k.yaml")
    head = build_model(cfg).roi_heads
    device = cfg.MODEL.DEVICE
    size = (1, head.res5[0].in_channels, 50, 75)
    features = torch.randn(size, device=device, requires_grad=True)
    boxes = [_boxes(8 if tiny else 1024, 800, 1200).to(device)]
    paths = {
        "ours": lambda: transform_lazily(head, features, boxes),
        "stock": lambda: head.res5(head.pooler([features], boxes)),
    }
    steps = {name: lambda path=path: path().sum().backward() for name, path in paths.items()}
    times = interleaved(steps, 3 if tiny else 11)
    row = [f"{1000 * times['stock'].median:.1f}", times["stock"].over(times["ours"])]
    show(
        "The C4 head, forward and backward", ["detectron2's, ms", "speed of the CPU's path"], [row]
    )
