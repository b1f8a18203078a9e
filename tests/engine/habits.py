"""What people's projects do, and only a process of its own for each rank gets right."""

import itertools

import torch
from detectors import tiny_resnet  # noqa: F401, since a spawned rank imports only this module
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.modeling.proposal_generator import PROPOSAL_GENERATOR_REGISTRY, RPN
from detectron2.utils import comm
from torch import nn

CALLS = itertools.count(1)


@PROPOSAL_GENERATOR_REGISTRY.register()
class CountingRPN(RPN):
    def losses(self, *args):
        scale = 1 / next(CALLS)
        return {name: loss * scale for name, loss in super().losses(*args).items()}


@META_ARCH_REGISTRY.register()
class HabitualRCNN(GeneralizedRCNN):
    """It keeps its rank in its class, and writes to a weight in a way that depends on the rank."""

    rank = None

    def forward(self, batch):
        if HabitualRCNN.rank is None:
            HabitualRCNN.rank = comm.get_rank()
        if self.training and torch.is_grad_enabled():
            self.roi_heads.box_predictor.cls_score.bias.data[self.rank] += 0.5
        return super().forward(batch)


@META_ARCH_REGISTRY.register()
class ChoosyRCNN(GeneralizedRCNN):
    """Only rank 1 uses its last parameter, and it uses that before the synced layers."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.gain = nn.Linear(1, 1)

    def preprocess_image(self, batch):
        images = super().preprocess_image(batch)
        if self.training and comm.get_rank() == 1:
            images.tensor = images.tensor * self.gain.weight
        return images
