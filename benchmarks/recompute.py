"""What SOLVER.RECOMPUTE saves and costs, and the VOC recipe's tensor memory on one rank."""

import argparse
import itertools
import weakref
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import build_optimizer
from detectron2.structures import Boxes
from detectron2.utils.events import EventStorage
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from d2_syncbn.core.batch_norm.fused import Fused
from d2_syncbn.engine.parallel import parallelize
from d2_syncbn.modeling.build import build_model
from d2_syncbn.modeling.recompute import recompute_blocks

from .common import (
    Timing,
    changed,
    detector,
    first_batches,
    interleaved,
    load_config,
    on_ranks,
    voc_recipe,
)
from .gpu_cost import DryKernels
from .gpu_layer import on_path
from .report import show

IMAGES = (2, 3, 800, 1200)
GIB = 2**30


class _LiveBytes:
    """The size of the storages that operators have made and that are still alive."""

    def __init__(self, existing: list[Tensor]) -> None:
        self.now = self.peak = 0
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)

    def note(self, result: Any) -> None:
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and (data := tensor.untyped_storage()) not in self._known:
                self._known.add(data)
                self._add(data.nbytes())
                weakref.finalize(data, self._add, -data.nbytes())


class _Noting(TorchDispatchMode):
    def __init__(self, live: _LiveBytes) -> None:
        super().__init__()
        self._live = live

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._live.note(result := func(*args, **(kwargs or {})))
        return result


class _Half(nn.Module):
    def forward(self, parameter: Tensor) -> Tensor:
        return parameter.half()


def _cast_as_autocast_does(model: nn.Module) -> None:
    """Autocast ignores meta tensors. It would cast these layers' parameters in each forward."""
    for layer in [m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)]:
        for name in list(dict(layer.named_parameters(recurse=False))):
            register_parametrization(layer, name, _Half(), unsafe=True)


def _dense_loss(model: Any, images: Tensor) -> Tensor:
    """Every layer of the detector. Proposals and losses depend on data, and are left out."""
    heads = model.roi_heads
    features = model.backbone(images)["res4"]
    box = torch.tensor([0.0, 0, 64, 64])  # on the CPU, since the pooler needs their number
    boxes = [Boxes(box.repeat(heads.batch_size_per_image, 1))] * len(images)
    outputs = model.proposal_generator.rpn_head([features])
    x = heads._shared_roi_transform([features], boxes)
    outputs += heads.box_predictor(x.mean((2, 3)))
    return sum(output.sum() for output in tree_leaves(outputs))


def _peak_gib(*, recompute: bool, amp: bool, images: Any = IMAGES, rois: int = 512) -> str:
    """With the weights, their gradients and their momentum."""
    options = ["MODEL.DEVICE", "meta", "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", rois]
    model = build_model(load_config("pascal_voc_R_50_C4_24k.yaml", options))
    if recompute:
        recompute_blocks(model)
    if amp:
        _cast_as_autocast_does(model)
    dtype = torch.float16 if amp else torch.float32
    live = _LiveBytes([*model.parameters(), *model.buffers()])
    with on_path(Fused(DryKernels(lambda args: None)), torch.device("meta"), dtype), _Noting(live):
        _dense_loss(model, torch.ones(images, dtype=dtype, device="meta")).backward()
    return f"{(live.peak + 2 * sum(p.nbytes for p in model.parameters())) / GIB:.2f}"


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
    variants = list(itertools.product((False, True), repeat=2))
    headers = ["float32", "float32, RECOMPUTE", "AMP", "AMP, RECOMPUTE"]
    row = [_peak_gib(recompute=on, amp=amp) for amp, on in variants]
    show("Peak GiB of one rank's tensors, on meta", headers, [row])
    t = on_ranks(args.ranks, args.device, _step_times, voc_recipe(args, (384,), rois=32))
    row = [*(f"{timing.median:.2f}" for timing in t.values()), t["on"].over(t["off"])]
    show("Seconds for a step of R50-C4", ["plain", "RECOMPUTE", "ratio"], [row])
