"""What fits one card: 8 ranks at full size, on a null GPU.

The allocator, the turns and the offloading are the real ones. No kernel runs, so the detectors'
proposals and losses, which depend on values, are left out.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
import torchvision
from detectron2.modeling.poolers import convert_boxes_to_pooler_format
from detectron2.structures import Boxes
from detectron2.utils import comm
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from d2_syncbn.core.batch_norm import paths
from d2_syncbn.core.batch_norm.fused import Fused
from d2_syncbn.core.memory.out_of_memory import exit_when_out_of_memory
from d2_syncbn.core.memory.sharing import current_shared_gpu
from d2_syncbn.core.precise_bn.recorder import Recorder
from d2_syncbn.core.repeatable.table import deterministic_kernels
from d2_syncbn.engine.parallel import parallelize
from d2_syncbn.modeling.build import build_model
from d2_syncbn.modeling.recompute import recompute_blocks

from .common import load_config, on_ranks, show
from .gpu_cost import DryKernels
from .shared_card import CONTEXT_MIB, ROOT

RANKS = 8
GIB = 2**30
WORKSPACE_MIB = 512  # what each convolution asks for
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
            shares = convert_boxes_to_pooler_format(boxes).chunk(len(levels))
            poolers = heads.box_pooler.level_poolers
            x = torch.cat([pool(*inputs) for pool, *inputs in zip(poolers, levels, shares)])
            x = heads.box_head(x)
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
def _figures(name: str) -> list[float]:
    """The GiB of the card and of the host, and the last step's copied GiB and emptied caches."""
    import nullgpu

    nullgpu.allow_roi_pooling()
    exit_when_out_of_memory()
    build, shape, amp, _ = WORKS[name]
    for dtype in (torch.float16, torch.float32):  # our layer takes the memory of its kernels
        key = torch.device("cuda", 0), dtype
        paths.chosen[key] = Fused(DryKernels(lambda args: None))
        paths._agreed[(*key, None)] = True
    model = build().cuda()
    wrapped = parallelize(model, "DDP", virtual=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    card = current_shared_gpu()
    for _ in range(STEPS):
        copied = card.offloader.copied
        emptied = card.caches_emptied
        with torch.autocast("cuda", enabled=amp, cache_enabled=False):
            loss = wrapped(torch.empty(shape, device="cuda")).float().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    last_step = card.offloader.copied - copied, card.caches_emptied - emptied
    if name.startswith("VOC"):
        recorder = Recorder(model, sync=True)
        with recorder.attached(), recorder:
            for _ in range(2):
                model(torch.empty(shape, device="cuda"))
    with torch.no_grad():
        for _ in range(2):
            model.eval()(torch.empty(1, *shape[1:], device="cuda"))
    own = nullgpu.counters()["card_peak"], card.offloader.most_offloaded, *last_step
    used, on_host, copied, emptied = zip(*comm.all_gather(own))
    return [max(used) / GIB, sum(on_host) / GIB, sum(copied) / GIB, max(emptied)]


def _detectron2_without_extension(folder: Path) -> None:
    """Its Python files serve any torch. Its extension is built for one, and is not needed here."""
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(files("detectron2"), folder / "detectron2", ignore=ignored, dirs_exist_ok=True)
    (folder / "detectron2/_C.py").touch()


def measure(name: str, card_gib: int, folder: Path) -> list[Any]:
    _detectron2_without_extension(folder)
    sizes = {"CARD": 1024 * card_gib, "CONTEXT": CONTEXT_MIB, "WORKSPACE": WORKSPACE_MIB}
    sizes["COPY_LIMIT"] = 0.25
    env = os.environ | {f"NULLGPU_{kind}_MIB": str(size) for kind, size in sizes.items()}
    env["PYTHONPATH"] = str(folder.resolve())
    command = [ROOT / "run", "python", "--null-gpus", "1", "-m", "benchmarks.fit", name]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    if "the GPU is out of memory" in result.stderr:
        return [name, card_gib, "does not fit"]
    if result.returncode:
        raise RuntimeError(result.stderr)
    *sizes, emptied = json.loads(result.stdout.splitlines()[-1])
    return [name, card_gib, *(f"{size:.1f}" for size in sizes), emptied]


def run(args: argparse.Namespace) -> None:
    rows = []
    for name, (*_, cards) in WORKS.items():
        for card in cards:
            rows.append(measure(name, card, args.output_dir / "site"))
            print(*rows[-1], file=sys.stderr, flush=True)
    headers = ["work", "card, GiB", "used", "offloaded on the host", "copied in a step"]
    show(f"{RANKS} ranks on one card", [*headers, "caches that a rank empties in a step"], rows)


if __name__ == "__main__":
    print(json.dumps(on_ranks(1, "cuda", _figures, sys.argv[1], num_ranks=RANKS)))
