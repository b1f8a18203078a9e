"""What SOLVER.RECOMPUTE saves and costs, and the VOC recipe's tensor memory on 1 to 8 GPUs."""

import argparse
import ctypes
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

from d2_syncbn import VirtualRanks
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
    on_simulated_gpus,
    peak_mib,
    voc_recipe,
)
from .gpu_cost import DryKernels
from .gpu_layer import on_path
from .gpu_recipe import peak_of_a_step
from .report import show
from .thin import in_every_rank

RANKS = 8
IMAGES = (2, 3, 800, 1200)
GIB = 2**30


_M_MMAP_THRESHOLD = -3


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


def _hosted(count: int, device: str, *overrides: Any, recompute: bool) -> VirtualRanks:
    cfg = load_config("pascal_voc_R_50_C4_24k.yaml", ["MODEL.DEVICE", device, *overrides])
    model = build_model(cfg)
    if recompute:
        recompute_blocks(model)
    return VirtualRanks(model, count)


def _step(ranks: VirtualRanks, like: Tensor) -> None:
    ranks.model.zero_grad()
    ranks.backward(lambda model, _: _dense_loss(model, torch.ones_like(like)), ranks.hosted)


def _counted_peak(ranks: VirtualRanks, like: Tensor) -> int:
    """The bytes that a step adds, with its gradients, as the scheduler interleaves its ranks."""
    live = _LiveBytes([*ranks.model.parameters(), *ranks.model.buffers()])
    with in_every_rank(ranks, lambda: _Noting(live)):
        _step(ranks, like)
    return live.peak


def _peak_gib(
    count: int, *, recompute: bool, amp: bool, images: Any = IMAGES, rois: int = 512
) -> str:
    ranks = _hosted(
        count, "meta", "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", rois, recompute=recompute
    )
    if amp:
        _cast_as_autocast_does(ranks.model)
    dtype = torch.float16 if amp else torch.float32
    path = Fused(DryKernels(lambda args: None))
    with on_path(path, torch.device("meta"), dtype):
        peak = _counted_peak(ranks, torch.empty(images, dtype=dtype, device="meta"))
    weights_and_momentum = 2 * sum(p.nbytes for p in ranks.model.parameters())
    return f"{(peak + weights_and_momentum) / GIB:.2f}"


def _against_resident_memory(*, recompute: bool) -> list[str]:
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # freed tensors leave resident memory
    options = ("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 32)
    like = torch.empty(2, 3, 192, 256)
    meta, real = (_hosted(4, device, *options, recompute=recompute) for device in ("meta", "cpu"))
    with on_path(Fused(DryKernels(lambda args: None)), torch.device("meta"), like.dtype):
        counted = _counted_peak(meta, like.to("meta")) / 2**20
    _step(real, like)  # which loads the libraries' own buffers
    real.model.zero_grad()
    resident = peak_mib(lambda: _step(real, like), "cpu")
    return [str(recompute), f"{counted:.0f}", f"{resident:.0f}", f"{resident / counted:.2f}"]


def against_a_real_step() -> None:
    """The trainer's second step on a simulated GPU, with its proposals, losses and optimizer."""
    count = 4
    size = (320, 480)
    rois = 64
    rows = []
    for recompute in (False, True):
        counted = _peak_gib(count, recompute=recompute, amp=False, images=(2, 3, *size), rois=rois)
        real = peak_of_a_step(count, size, rois, recompute=recompute) / GIB
        rows.append([recompute, counted, f"{real:.2f}", f"{real / float(counted):.2f}"])
    headers = ["RECOMPUTE", "counted", "simulated GPU", "ratio"]
    show(f"Peak GiB of {count} ranks with images of {size} and {rois} ROIs", headers, rows)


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
    headers = ["GPUs", "float32", "float32, RECOMPUTE", "AMP", "AMP, RECOMPUTE"]
    rows = [
        [n, *(_peak_gib(RANKS // n, recompute=on, amp=amp) for amp, on in variants)]
        for n in (1, 2, 4, 8)
    ]
    show(f"Peak GiB of tensors on each GPU with {RANKS} virtual ranks, on meta", headers, rows)
    t = on_ranks(args.ranks, args.device, _step_times, voc_recipe(args, (384,), rois=32))
    row = [*(f"{timing.median:.2f}" for timing in t.values()), t["on"].over(t["off"])]
    show("Seconds for a step of R50-C4", ["plain", "RECOMPUTE", "ratio"], [row])
    rows = [_against_resident_memory(recompute=on) for on in (False, True)]
    headers = ["RECOMPUTE", "counted", "resident", "ratio"]
    show("Peak MiB that a step of 4 smaller ranks adds on the CPU", headers, rows)
    on_simulated_gpus(1, "-c", "from benchmarks import recompute; recompute.against_a_real_step()")
