"""Choosing the evaluator for a data set."""

import os
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators

from ..core.errors import InputError
from ..data.catalog import Datasets, ensure_registered
from ..data.coco.reader import LVIS_KEYS
from ..data.spec import without_part
from ..data.text import file_names
from .coco import CountOnceCOCOEvaluator, CountOnceLVISEvaluator
from .panoptic import PanopticEvaluator
from .semantic import SemanticEvaluator
from .voc import VOCEvaluator

_SEMANTIC = ("sem_seg", "cityscapes_sem_seg")
_PANOPTIC = ("coco_panoptic_seg", "cityscapes_panoptic_seg")
_TYPES = ("pascal_voc", "coco", "lvis", *_SEMANTIC, *_PANOPTIC)


def _from_config(cfg: CfgNode, dataset_name: str) -> dict[str, object]:
    names = list(dict.fromkeys([*cfg.DATASETS.TEST, dataset_name]))
    folder = file_names(names)[names.index(dataset_name)]
    return {
        "dataset_name": Datasets.of(cfg).register(dataset_name, "test"),
        "output_dir": os.path.join(cfg.OUTPUT_DIR, "inference", folder),
        "kpt_oks_sigmas": cfg.TEST.KEYPOINT_OKS_SIGMAS,
        "max_dets_per_image": cfg.TEST.DETECTIONS_PER_IMAGE,
    }


@configurable(from_config=_from_config)
def build_evaluator(
    dataset_name: str,
    *,
    output_dir: str | None = None,
    kpt_oks_sigmas: tuple[float, ...] = (),
    max_dets_per_image: int = 100,
) -> DatasetEvaluator:
    """The evaluator for the set's ``evaluator_type``, which counts each image once.

    Call it as ``build_evaluator(cfg, dataset_name)``, or with the name alone. A set without that
    metadata gets COCO's. A panoptic set also gets COCO's and the semantic one, if it has their
    ground truth.

    Args:
        max_dets_per_image: how many of an image's detections COCO's AP counts. -1 is all.
    """
    ensure_registered(dataset_name)
    kind = evaluator_type(dataset_name)
    if kind == "pascal_voc":
        return VOCEvaluator(dataset_name, output_dir=output_dir)
    if kind == "lvis":
        return CountOnceLVISEvaluator(dataset_name, output_dir=output_dir)
    if kind in _SEMANTIC:
        return SemanticEvaluator(dataset_name)
    options: dict[str, Any] = {
        "output_dir": output_dir,
        "kpt_oks_sigmas": kpt_oks_sigmas,
        "limit": max_dets_per_image,
    }
    if kind == "coco":
        return CountOnceCOCOEvaluator(dataset_name, **options)
    evaluators: list[DatasetEvaluator] = [PanopticEvaluator(dataset_name)]
    fields = DatasetCatalog.get(dataset_name)[0].keys()
    if "sem_seg_file_name" in fields:
        evaluators.append(SemanticEvaluator(dataset_name))
    if "annotations" in fields:
        evaluators.append(CountOnceCOCOEvaluator(dataset_name, **options))
    return DatasetEvaluators(evaluators)


def evaluator_type(dataset_name: str) -> str:
    """The set's ``evaluator_type``, or an `InputError` if we cannot evaluate the set."""
    if dataset_name in DatasetCatalog:  # else loading the set says what is wrong with its name
        ensure_registered(dataset_name)
    metadata = MetadataCatalog.get(dataset_name)
    kind = metadata.get("evaluator_type", "coco")
    if kind == "coco" and _has_lvis_file(without_part(dataset_name)):
        kind = "lvis"
    if kind not in _TYPES:
        raise InputError(
            f"{dataset_name!r} has the evaluator_type {kind!r}, and only {', '.join(_TYPES)} are "
            "built in. --import a module that has a build_evaluator(cfg, dataset_name), or "
            "override that in a subclass of SyncBNTrainer."
        )
    needed = ("stuff_classes", "ignore_label") if kind in _SEMANTIC else ()
    lacking = [key for key in needed if metadata.get(key) is None]
    if lacking:
        raise InputError(
            f"The metadata of {dataset_name!r} lacks {' and '.join(lacking)}, which its evaluation "
            "needs. Set that where the set is registered."
        )
    return kind


def _has_lvis_file(dataset_name: str) -> bool:
    """Whether a set that was registered as COCO has the labels of LVIS."""
    file = str(MetadataCatalog.get(dataset_name).get("json_file", ""))
    quoted_key = f'"{LVIS_KEYS[0]}"'.encode()
    return os.path.isfile(file) and quoted_key in Path(file).read_bytes()
