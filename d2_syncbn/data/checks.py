"""Checking a config's data sets before the first step."""

import os
from functools import partial

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..core.errors import Check, InputError, problems_of
from .catalog import is_voc, prepare_dataset

HAVE_ROI_HEADS = ("GeneralizedRCNN", "PanopticFPN", "RankInvariantRCNN")


def check_dataset(cfg: CfgNode, name: str) -> None:
    prepare_dataset(cfg, name)
    metadata = MetadataCatalog.get(name)
    for key in ("json_file", "image_root"):
        path = metadata.get(key)
        if path and "://" not in str(path) and not os.path.exists(path):
            raise InputError(
                f"The data set {name!r} needs {path}, which does not exist. Put it there, or for "
                "a built-in name set DETECTRON2_DATASETS."
            )
    load: list[Check] = []
    # Reading a VOC folder checks its files. A COCO file tells its classes only once it is loaded.
    if is_voc(name) or (metadata.get("json_file") and metadata.get("thing_classes") is None):
        load.append(partial(DatasetCatalog.get, name))
    if problems := problems_of([*load, partial(_check_class_count, cfg, name)]):
        raise InputError("\n".join(problems))


def _check_class_count(cfg: CfgNode, name: str) -> None:
    classes = MetadataCatalog.get(name).get("thing_classes")
    nodes = {"RetinaNet": "RETINANET", **dict.fromkeys(HAVE_ROI_HEADS, "ROI_HEADS")}
    node = nodes.get(cfg.MODEL.META_ARCHITECTURE)
    if classes and node and len(classes) != (count := cfg.MODEL[node].NUM_CLASSES):
        raise InputError(
            f"MODEL.{node}.NUM_CLASSES is {count}, and the data set {name!r} has {len(classes)} "
            f"classes. Set it to {len(classes)}."
        )
