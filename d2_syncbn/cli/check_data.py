"""d2-syncbn check-data."""

import argparse
import itertools
import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.data import MetadataCatalog
from detectron2.data.detection_utils import check_image_size, read_image

from ..compat import get_logger
from ..config import editable_copy
from ..core.errors import InputError, problems_of, some
from ..data.catalog import prepare_dataset
from ..data.checks import ImageSet, dataset_checks, load_records
from ..data.findings import Findings, with_progress
from ..data.text import brief
from ..data.voc.folder import list_splits
from .common import load_yaml_config

_CLASSES_SHOWN = 100
_SPLITS_COMPARED = 8


def run(args: argparse.Namespace) -> None:
    if not (args.config_file or args.voc_root or args.coco_json):
        raise InputError(
            "There is nothing to check. Give --voc-root, --coco-json or --config-file."
        )
    if args.opts and not args.config_file:
        raise InputError(f"{args.opts[0]} is an override, which needs a --config-file.")
    if others := [path for path in args.coco_json or () if not path.lower().endswith(".json")]:
        raise InputError(f"--coco-json is {others[0]}. Give a file whose name ends in .json.")
    logger = get_logger("d2_syncbn")  # for the readers' progress and warnings
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    cfg = load_yaml_config(args) if args.config_file else editable_copy(get_cfg())
    cfg.DATASETS.VOC.ROOT = args.voc_root or cfg.DATASETS.VOC.ROOT
    cfg.DATASETS.COCO.IMAGE_ROOT = args.image_root or cfg.DATASETS.COCO.IMAGE_ROOT
    splits = args.split or (list_splits(args.voc_root) if args.voc_root else [])
    names = [*splits, *(args.coco_json or ())]
    train, test = cfg.DATASETS.TRAIN, cfg.DATASETS.TEST
    if not (names or train or test):
        raise InputError("The config names no data set. Set DATASETS.TRAIN or DATASETS.TEST.")
    images: dict[str, ImageSet] = {}
    checks = [
        partial(_check, cfg, name, args.decode, images)
        for name in dict.fromkeys(names or [*train, *test])
    ]
    problems = problems_of(checks)
    if names:
        _print_overlaps(images)
    elif not problems:  # what the trainer would say of these sets together
        prepare = partial(prepare_dataset, cfg)
        problems = problems_of(dataset_checks(train, test, prepare=prepare, class_count=None))
    if problems:
        raise InputError("\n".join(problems))


def _check(cfg: CfgNode, name: str, decode: bool, images: dict[str, ImageSet]) -> None:
    prepared = prepare_dataset(cfg, name)
    for part in dict.fromkeys([prepared.train, prepared.test]):
        records = load_records(part) or []
        images[part] = ImageSet(records)
        print(f"{part}: {_describe(records, MetadataCatalog.get(part).get('thing_classes', []))}")
        if decode:
            findings = Findings(f"The data set {part!r}")
            with ThreadPoolExecutor() as pool:
                faults = pool.map(_decoding_fault, records)
                for _, fault in zip(with_progress(records, f"Decoding {part!r}"), faults):
                    if fault:
                        findings.error(fault)
            findings.raise_errors()


def _describe(records: list[dict[str, Any]], classes: list[str]) -> str:
    objects = [obj for record in records for obj in record.get("annotations", [])]
    counts = Counter(obj["category_id"] for obj in objects)
    parts = [f"{len(records)} images", f"{len(objects)} boxes"]
    for field, what in (("segmentation", "masks"), ("keypoints", "with keypoints")):
        if count := sum(field in obj for obj in objects):
            parts.append(f"{count} {what}")
    listed = some(
        (f"{brief(label)} {counts[n]}" for n, label in enumerate(classes)), _CLASSES_SHOWN
    )
    return ", ".join([*parts, f"{len(classes)} classes ({listed})"])


def _print_overlaps(images: dict[str, ImageSet]) -> None:
    for first, second in itertools.combinations(list(images)[:_SPLITS_COMPARED], 2):
        if shared := images[first].shared_with([images[second]]):
            print(f"{first} and {second} share {len(shared)} images.")


def _decoding_fault(record: dict[str, Any]) -> str | None:
    try:
        check_image_size(record, read_image(record["file_name"], "BGR"))
    except Exception as error:
        return f"{record['file_name']}: {error}. Replace the file."
    return None
