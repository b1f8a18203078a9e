"""SOLVER.RANK_INVARIANT: R-CNN parts whose step does not depend on how a batch is split."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import (
    FastRCNNConvFCHead,
    FastRCNNOutputLayers,
    MaskRCNNConvUpsampleHead,
    Res5ROIHeads,
    ROIHeads,
    StandardROIHeads,
)
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from ..aliases import add_moved_modules
from ..compat import stock_sampler_names
from ..core.batch_norm.kinds import BatchNorm, has_base
from ..core.batch_norm.layer import SyncBatchNorm
from ..core.comm.collectives import all_reduce_host, get_world_size
from ..core.errors import InputError, some
from ..core.sampling.seeds import derive_seed, seeded_rng
from .roi_heads import Res5ROIHeadsExtraNorm

add_moved_modules(__name__)


class _SeededPerImage:
    """For modules that sample once for each image of a batch, in order."""

    _seeds: Iterator[int]

    def set_image_seeds(self, seeds: list[int]) -> None:
        self._seeds = iter(seeds)

    def _next_image(self, purpose: str) -> AbstractContextManager[None]:
        return seeded_rng(derive_seed(next(self._seeds), purpose), device=True)


class RankInvariantRCNN(GeneralizedRCNN):
    """In training, pads to the global batch's shape and gives its parts each image's seed."""

    def preprocess_image(self, batched_inputs: list[dict[str, Any]]) -> ImageList:
        images = super().preprocess_image(batched_inputs)
        if not self.training:
            return images
        if any("sample_seed" not in sample for sample in batched_inputs):
            raise InputError(
                "A rank-invariant model needs the 'sample_seed' of each image. Load its batches "
                "with d2_syncbn's build_train_loader."
            )
        for part in (self.proposal_generator, self.roi_heads):
            part.set_image_seeds([sample["sample_seed"] for sample in batched_inputs])
        height, width = images.tensor.shape[-2:]
        full_height, full_width = all_reduce_host(torch.tensor([height, width]), "MAX").tolist()
        padded = F.pad(images.tensor, (0, full_width - width, 0, full_height - height))
        return ImageList(padded, images.image_sizes)


class RankInvariantRPN(_SeededPerImage, RPN):
    """Samples anchors by each image's seed. Its losses are already divided by a fixed count."""

    def _subsample_labels(self, label: Tensor) -> Tensor:
        with self._next_image("anchors"):
            return super()._subsample_labels(label)


class _RankInvariantHeads(_SeededPerImage, ROIHeads):
    """Samples ROIs by each image's seed, and divides the losses by global counts."""

    def _sample_proposals(self, *args: Tensor) -> tuple[Tensor, Tensor]:
        with self._next_image("rois"):
            return super()._sample_proposals(*args)

    def label_and_sample_proposals(self, *args: list[Instances]) -> list[Instances]:
        proposals = super().label_and_sample_proposals(*args)
        classes = torch.cat([image.gt_classes for image in proposals])
        self._counts = torch.tensor([len(classes), int((classes < self.num_classes).sum())])
        return proposals

    def forward(self, *args: Any, **kwargs: Any) -> tuple[list[Instances], dict[str, Tensor]]:
        instances, losses = super().forward(*args, **kwargs)
        if not self.training:
            return instances, losses
        # Each loss is a mean over this rank's ROIs, and gradients are averaged over ranks.
        counts = self._counts.double()
        box, mask = (counts * get_world_size() / all_reduce_host(counts).clamp(min=1)).tolist()
        return instances, {k: v * (mask if k == "loss_mask" else box) for k, v in losses.items()}


class RankInvariantRes5ROIHeads(_RankInvariantHeads, Res5ROIHeads):
    pass


class RankInvariantRes5ROIHeadsExtraNorm(_RankInvariantHeads, Res5ROIHeadsExtraNorm):
    pass


class RankInvariantStandardROIHeads(_RankInvariantHeads, StandardROIHeads):
    pass


# The rank-invariant twin of each class that has one.
TWINS: dict[type, type] = {
    GeneralizedRCNN: RankInvariantRCNN,
    RPN: RankInvariantRPN,
    Res5ROIHeads: RankInvariantRes5ROIHeads,
    Res5ROIHeadsExtraNorm: RankInvariantRes5ROIHeadsExtraNorm,
    StandardROIHeads: RankInvariantStandardROIHeads,
}

# The config nodes and keys that name a class with a rank-invariant twin.
TWIN_KEYS = (("", "META_ARCHITECTURE"), ("PROPOSAL_GENERATOR", "NAME"), ("ROI_HEADS", "NAME"))
TWIN_NAMES = {cls.__name__: twin.__name__ for base, twin in TWINS.items() for cls in (base, twin)}

_KNOWN_HEADS = {
    "proposal_generator.rpn_head": StandardRPNHead,
    "roi_heads.box_head": FastRCNNConvFCHead,
    "roi_heads.box_predictor": FastRCNNOutputLayers,
    "roi_heads.mask_head": MaskRCNNConvUpsampleHead,
    "roi_heads.keypoint_head": None,
}


def _refuse(problems: list[str]) -> None:
    if problems:
        raise InputError("\n".join(f"SOLVER.RANK_INVARIANT is set, but {p}" for p in problems))


def check_invariant_config(cfg: CfgNode) -> None:
    problems = []
    for node, key in TWIN_KEYS:
        if (name := cfg.MODEL.get(node, cfg.MODEL)[key]) not in TWIN_NAMES:
            problems.append(
                f"{'.'.join(filter(None, ('MODEL', node, key)))} is {name!r}, which has no "
                f"invariant form. These have: {', '.join(cls.__name__ for cls in TWINS)}."
            )
    if cfg.MODEL.KEYPOINT_ON:
        problems.append("the keypoint loss is normalised per rank. Unset MODEL.KEYPOINT_ON.")
    if not cfg.MODEL.SYNC_BN.ENABLED:
        problems.append("MODEL.SYNC_BN.ENABLED is False. Set it to True.")
    if (group := cfg.MODEL.SYNC_BN.GROUP) != "World":
        problems.append(f"MODEL.SYNC_BN.GROUP is {group!r}. Use 'World'.")
    if (sampler := cfg.DATALOADER.SAMPLER_TRAIN) in stock_sampler_names(cfg):
        problems.append(f"DATALOADER.SAMPLER_TRAIN is {sampler!r}. Use 'PaddedTrainingSampler'.")
    _refuse(problems)


def check_invariant_model(model: nn.Module) -> None:
    modules = dict(model.named_modules())
    problems = [
        f"{name or 'the model'} is a {type(modules.get(name)).__name__}, with no invariant form."
        for name in ("", "proposal_generator", "roi_heads")
        if type(modules.get(name)) not in TWINS.values()
    ]
    problems += [
        f"{name} is a {type(modules[name]).__name__}, which is not known to be invariant. "
        + (f"Use {known.__name__}." if known else "Leave it out.")
        for name, known in _KNOWN_HEADS.items()
        if name in modules and type(modules[name]) is not known
    ]
    if getattr(modules.get("roi_heads.box_predictor"), "use_fed_loss", False):
        problems.append(
            "USE_FED_LOSS draws its classes from each rank's labels. Turn that key off."
        )
    if local := [
        name
        for name, m in modules.items()
        if isinstance(m, BatchNorm) and not (isinstance(m, SyncBatchNorm) and m._group.is_world())
    ]:
        problems.append(
            f"{some(local, 3)} are local BN layers, or sync over a subgroup. Set their NORM key to "
            "'SyncBN', 'FrozenBN' or 'GN' in place of 'BN'."
        )
    if noisy := [
        name
        for name, m in modules.items()
        if has_base(m, "_DropoutNd", "DropPath", "StochasticDepth")
        and vars(m).get("p", vars(m).get("drop_prob", 1))
    ]:
        problems.append(f"{some(noisy, 3)} drop activations at random. Set their rates to 0.")
    _refuse(problems)
