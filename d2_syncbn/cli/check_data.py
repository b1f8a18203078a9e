"""d2-syncbn check-data."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.detection_utils import check_image_size, read_image

from ..config import editable_copy
from ..core.errors import InputError, problems_of
from ..data.catalog import prepare_dataset
from ..data.voc.folder import list_splits
from .common import load_yaml_config


def run(args: argparse.Namespace) -> None:
    if not args.config_file and not args.voc_root:
        raise InputError("There is nothing to check. Give --voc-root DIR or --config-file FILE.")
    if args.opts and not args.config_file:
        raise InputError(f"{args.opts[0]} is an override, which needs a --config-file.")
    cfg = load_yaml_config(args) if args.config_file else editable_copy(get_cfg())
    names = args.split or [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]
    if args.voc_root:
        cfg.DATASETS.VOC.ROOT = args.voc_root
        names = args.split or list_splits(args.voc_root)
    checks = [partial(_check, cfg, name, args.decode) for name in dict.fromkeys(names)]
    if problems := problems_of(checks):
        raise InputError("\n".join(problems))


def _check(cfg: CfgNode, name: str, decode: bool) -> None:
    prepare_dataset(cfg, name)
    dicts = DatasetCatalog.get(name)
    boxes = [obj["category_id"] for record in dicts for obj in record.get("annotations", [])]
    classes = MetadataCatalog.get(name).get("thing_classes", [])
    counts = ", ".join(f"{label} {boxes.count(n)}" for n, label in enumerate(classes))
    print(f"{name}: {len(dicts)} images, {len(boxes)} boxes, {len(classes)} classes ({counts})")
    if decode:
        with ThreadPoolExecutor() as pool:
            if faults := [fault for fault in pool.map(_decoding_fault, dicts) if fault]:
                raise InputError("\n  ".join([f"Images of {name!r} cannot be used:", *faults]))


def _decoding_fault(record: dict[str, Any]) -> str | None:
    try:
        check_image_size(record, read_image(record["file_name"], "BGR"))
    except Exception as error:
        return f"{record['file_name']}: {error}. Replace the file."
    return None
