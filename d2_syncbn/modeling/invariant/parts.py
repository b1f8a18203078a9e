"""R-CNN parts whose training step does not depend on how a batch is split between ranks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import Res5ROIHeads, ROIHeads, StandardROIHeads
from detectron2.structures import ImageList, Instances
from torch import Tensor

from ...core.comm.collectives import all_reduce_host, get_world_size
from ...core.errors import InputError
from ...core.sampling.seeds import derive_seed, seeded_rng
from ..roi_heads import Res5ROIHeadsExtraNorm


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
