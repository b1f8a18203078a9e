"""d2-syncbn check-data."""

import argparse
import itertools
import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import get_cfg
from detectron2.data import MetadataCatalog
from detectron2.data.detection_utils import check_image_size, read_image

from ..compat import get_logger
from ..config import editable_copy
from ..core.errors import InputError, format_list, problems_of
from ..data.catalog import Datasets
from ..data.checks import DataCheck, check_boxes, load_records
from ..data.findings import Findings
from ..data.image_set import image_paths, shared_images
from ..data.text import brief, file_names
from ..data.voc.folder import list_splits
from ..progress import Progress
from ..recipe.settings import check_writable
from .common import Job
from .sheets import draw_sheets

_CLASSES_SHOWN = 100
_SPLITS_COMPARED = 8


def run(args: argparse.Namespace) -> None:
    _check_flags(args)
    logger = get_logger("d2_syncbn")  # for the readers' progress and warnings
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    datasets = _datasets(args)
    splits = args.split or (list_splits(args.voc_root) if args.voc_root else [])
    names = [*splits, *(args.coco_json or ())]
    if not (names or datasets.train or datasets.test):
        raise InputError("The config names no data set. Set DATASETS.TRAIN or DATASETS.TEST.")
    uses = ("train", "test")
    together = [] if names else DataCheck(datasets, {}, uses).checks()  # as the trainer checks them
    parts = dict.fromkeys(
        datasets.part_name(name, use) for use in uses for name in names or getattr(datasets, use)
    )
    images: dict[str, list[str]] = {}
    problems = problems_of(partial(_check, datasets, part, args, images) for part in parts)
    if args.draw:
        for name, stem in zip(images, file_names(list(images))):
            draw_sheets(name, Path(args.draw), stem)
    if names:
        _print_overlaps(images)
    problems = problems or problems_of(together)
    if problems:
        raise InputError("\n".join(problems))


def _check_flags(args: argparse.Namespace) -> None:
    if not (args.config_file or args.voc_root or args.coco_json):
        raise InputError(
            "There is nothing to check. Give --voc-root, --coco-json or --config-file."
        )
    if args.draw:
        check_writable(args.draw, "--draw")
    if args.opts and not args.config_file:
        raise InputError(f"{args.opts[0]} is an override, which needs a --config-file.")
    others = [path for path in args.coco_json or () if not path.lower().endswith(".json")]
    if others:
        raise InputError(f"--coco-json is {others[0]}. Give a file whose name ends in .json.")


def _datasets(args: argparse.Namespace) -> Datasets:
    """The config's data sets, with the folders that the flags give."""
    datasets = Job(args).recipe.datasets() if args.config_file else Datasets()
    voc = (datasets.voc or editable_copy(get_cfg()).DATASETS.VOC).clone()
    voc.ROOT = args.voc_root or voc.ROOT
    return replace(datasets, voc=voc, image_root=args.image_root or datasets.image_root)


def _check(
    datasets: Datasets, name: str, args: argparse.Namespace, images: dict[str, list[str]]
) -> None:
    records = load_records(datasets.register(name, "train")) or []
    images[name] = image_paths(records)
    classes = MetadataCatalog.get(name).get("thing_classes", [])
    print(f"{name}: {_describe(records, classes)}")
    check_boxes(name, records, training=True, only_warn=True)
    if args.decode:
        findings = Findings(f"The data set {name!r}")
        with ThreadPoolExecutor() as pool:
            faults = pool.map(_decoding_fault, records)
            for _, fault in zip(Progress(records, f"Decoding {name!r}"), faults):
                if fault:
                    findings.error(fault)
        findings.raise_errors()


def _describe(records: list[dict[str, Any]], classes: list[str]) -> str:
    objects = [obj for record in records for obj in record.get("annotations", [])]
    counts = Counter(obj["category_id"] for obj in objects)
    parts = [f"{len(records)} images", f"{len(objects)} boxes"]
    for field, what in (("segmentation", "masks"), ("keypoints", "with keypoints")):
        count = sum(field in obj for obj in objects)
        if count:
            parts.append(f"{count} {what}")
    by_class = [f"{brief(label)} {counts[number]}" for number, label in enumerate(classes)]
    listed = format_list(by_class, _CLASSES_SHOWN)
    return ", ".join([*parts, f"{len(classes)} classes ({listed})"])


def _print_overlaps(images: dict[str, list[str]]) -> None:
    for first, second in itertools.combinations(list(images)[:_SPLITS_COMPARED], 2):
        shared = shared_images(images[first], images[second])
        if shared:
            print(f"{first} and {second} share {len(shared)} images.")


def _decoding_fault(record: dict[str, Any]) -> str | None:
    try:
        check_image_size(record, read_image(record["file_name"], "BGR"))
    except Exception as error:
        return f"{record['file_name']}: {error}. Replace the file."
    return None
