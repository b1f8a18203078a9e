"""Choosing the mapper that a YAML config asks for."""

import copy
from collections.abc import Callable
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T

from ..extensions import provided


class _Mapper(DatasetMapper):
    """detectron2's mapper, which after a crop would look for masks in an image without objects."""

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        objects = record.get("annotations", ())
        if self.recompute_boxes and all(obj.get("iscrowd") for obj in objects):
            plain = copy.copy(self)
            plain.recompute_boxes = False
            return plain(record)
        return super().__call__(record)


def build_train_mapper(cfg: CfgNode) -> Callable[[Any], Any]:
    """The mapper of an imported module's ``build_train_mapper(cfg)``, or else detectron2's."""
    build = provided(cfg, "build_train_mapper")
    if build:
        return build(cfg)
    is_semantic = "SemanticSegmentor" in cfg.MODEL.META_ARCHITECTURE
    if is_semantic and "SINGLE_CATEGORY_MAX_AREA" in cfg.INPUT.CROP:
        return DatasetMapper(cfg, True, augmentations=_semantic_augmentations(cfg))
    return _Mapper(cfg, True)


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
