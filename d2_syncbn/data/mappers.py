"""Choosing the mapper that a YAML config asks for."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T

from ..extensions import provided
from .label_images import read_labels


class TrainMapper(DatasetMapper):
    """detectron2's mapper without two faults.

    That one reads the brightness of a label image with a palette, and after a crop it looks for
    masks in an image without objects.
    """

    recompute_boxes: bool
    augmentations: Any

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        mapper = copy.copy(self)
        if all(obj.get("iscrowd") for obj in record.get("annotations", ())):
            mapper.recompute_boxes = False
        if "sem_seg_file_name" in record:
            record = dict(record)
            labels = read_labels(record.pop("sem_seg_file_name"))
            mapper.augmentations = partial(self._augment_with, labels)
        return DatasetMapper.__call__(mapper, record)

    def _augment_with(self, labels: np.ndarray, inputs: T.AugInput) -> Any:
        # detectron2 resizes only bytes and floats.
        inputs.sem_seg = labels if labels.dtype == np.uint8 else labels.astype(np.float32)
        return self.augmentations(inputs)


def build_train_mapper(cfg: CfgNode) -> Callable[[Any], Any]:
    """The mapper of an imported module's ``build_train_mapper(cfg)``, or else detectron2's."""
    build = provided(cfg, "build_train_mapper")
    if build:
        return build(cfg)
    is_semantic = "SemanticSegmentor" in cfg.MODEL.META_ARCHITECTURE
    if is_semantic and "SINGLE_CATEGORY_MAX_AREA" in cfg.INPUT.CROP:
        return TrainMapper(cfg, True, augmentations=_semantic_augmentations(cfg))
    return TrainMapper(cfg, True)


def build_test_mapper(cfg: CfgNode) -> Callable[[Any], Any]:
    cfg = cfg.clone()
    cfg.defrost()
    # detectron2 would look up the training sets' keypoints, which only training needs.
    cfg.MODEL.KEYPOINT_ON = False
    return DatasetMapper(cfg, False)


def _semantic_augmentations(cfg: CfgNode) -> list[Any]:
    """What PointRend's and DeepLab's keys ask for. Only their training scripts read those keys."""
    options = cfg.INPUT
    crop = cfg.INPUT.CROP
    sizes = options.MIN_SIZE_TRAIN, options.MAX_SIZE_TRAIN, options.MIN_SIZE_TRAIN_SAMPLING
    steps: list[Any] = [T.ResizeShortestEdge(*sizes)]
    if crop.ENABLED:
        limits = crop.SINGLE_CATEGORY_MAX_AREA, cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE
        steps.append(T.RandomCrop_CategoryAreaConstraint(crop.TYPE, crop.SIZE, *limits))
    if options.get("COLOR_AUG_SSD"):
        from detectron2.projects.point_rend import ColorAugSSDTransform

        steps.append(ColorAugSSDTransform(img_format=options.FORMAT))
    if options.RANDOM_FLIP != "none":
        is_vertical = options.RANDOM_FLIP == "vertical"
        steps.append(T.RandomFlip(horizontal=not is_vertical, vertical=is_vertical))
    return steps
