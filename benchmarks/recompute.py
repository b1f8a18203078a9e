"""What SOLVER.RECOMPUTE saves and costs, and the VOC recipe's tensor memory on 1 to 8 GPUs."""

import argparse
import itertools
import weakref
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.solver import build_optimizer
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
from .gpu_layer import on_path, two_fake_ranks
from .report import show

RANKS, IMAGES = 8, (2, 3, 800, 1200)
GIB = 2**30


class _Memory(NamedTuple):
    """Bytes. The last two are one rank's, on top of the first."""

    state: int  # parameters, gradients and momentum
    kept: int  # between forward and backward
    peak: int


class _LiveBytes(TorchDispatchMode):
    """The size of the storages that operators have made and that are still alive."""

    def __init__(self, existing: list[Tensor]) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and (data := tensor.untyped_storage()) not in self._known:
                self._known.add(data)
                self._add(data.nbytes())
                weakref.finalize(data, self._add, -data.nbytes())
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
    heads, features = model.roi_heads, model.backbone(images)["res4"]
    boxes = images.new_empty(len(images) * heads.batch_size_per_image, 5)
    outputs = model.proposal_generator.rpn_head([features])
    x = heads.res5(heads.pooler.level_poolers[0](features, boxes))
    outputs += heads.box_predictor(x.mean((2, 3)))
    return sum(output.sum() for output in tree_leaves(outputs))


def _memory(*, recompute: bool, amp: bool) -> _Memory:
    model = build_model(load_config("pascal_voc_R_50_C4_24k.yaml", ["MODEL.DEVICE", "meta"]))
    if recompute:
        recompute_blocks(model)
    if amp:
        _cast_as_autocast_does(model)
    parameters = list(model.parameters())
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    live = _LiveBytes([*parameters, *(p.grad for p in parameters), *model.buffers()])
    dtype, path = torch.float16 if amp else torch.float32, Fused(DryKernels(lambda args: None))
    with two_fake_ranks(), on_path(path, torch.device("meta"), dtype), live:
        loss = _dense_loss(model, torch.empty(IMAGES, dtype=dtype, device="meta"))
        kept = live.now
        loss.backward()
    return _Memory(3 * sum(p.nbytes for p in parameters), kept, live.peak)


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


def _hosting(memory: _Memory, ranks: int) -> str:
    """Virtual ranks advance together from layer to layer, so their peaks can coincide."""
    return " / ".join(f"{(memory.state + ranks * part) / GIB:.1f}" for part in memory[1:])


def run(args: argparse.Namespace) -> None:
    variants = itertools.product((False, True), repeat=2)
    memory = {(amp, on): _memory(recompute=on, amp=amp) for amp, on in variants}
    headers = ["GPUs", "float32", "float32, RECOMPUTE", "AMP", "AMP, RECOMPUTE"]
    rows = [[n, *(_hosting(m, RANKS // n) for m in memory.values())] for n in (1, 2, 4, 8)]
    title = f"GiB of tensors on each GPU with {RANKS} virtual ranks: after forward / at the peak"
    show(f"{title} (counted on meta tensors)", headers, rows)

    off, on = memory[False, False], memory[False, True]
    counted = {
        "GiB kept for backward": (off.kept, on.kept),
        "GiB of tensors at the peak": (off.state + off.peak, on.state + on.peak),
    }
    rows = [
        [name, f"{a / GIB:.2f}", f"{b / GIB:.2f}", f"{b / a:.2f}"]
        for name, (a, b) in counted.items()
    ]
    t = on_ranks(args.ranks, args.device, _step_times, voc_recipe(args, (384,), rois=32))
    seconds = (f"{timing.median:.2f}" for timing in t.values())
    rows.append(["s a step, on smaller images", *seconds, t["on"].over(t["off"])])
    show("SOLVER.RECOMPUTE on R50-C4", ["what", "off", "on", "ratio"], rows)
