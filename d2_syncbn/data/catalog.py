"""Putting VOC folders and COCO files into detectron2's catalogs."""

import difflib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import pascal_voc

from ..config import editable_copy
from ..core.errors import InputError, some
from .holdout import check_share, register_parts, source_of
from .spec import COCOEntry, DeferredEntry, Records, StockEntry, VOCEntry
from .voc.reader import AnnotationCache, find_class_names


@dataclass(frozen=True)
class Prepared:
    """What a name of DATASETS.TRAIN or TEST stands for in each, and the config that says so."""

    train: str
    test: str
    cfg: CfgNode


def register_voc(
    name: str,
    dirname: str | os.PathLike[str],
    split: str,
    year: int = 2012,
    class_names: Sequence[str] | None = None,
) -> None:
    """Register one split of a VOC-format folder for training and evaluation.

    Args:
        split: a file of ImageSets/Main without ".txt", a subfolder, or the path of a list file.
            In a folder without split files or subfolders, the split "all" is every image.
        year: 2007 is evaluated with 11-point AP, any other year with all-point AP.
        class_names: in the order of their ids. By default they are found in the annotation files
            of the entire folder, now, and sorted.
    """
    _register_voc(name, os.fspath(dirname), split, year, class_names, AnnotationCache())


def _register_voc(
    name: str,
    dirname: str,
    split: str,
    year: int,
    class_names: Sequence[str] | None,
    cache: AnnotationCache,
) -> None:
    if name in DatasetCatalog:
        raise InputError(f"A data set named {name!r} is already registered. Choose another name.")
    if isinstance(class_names, str):
        raise InputError(f"class_names is the string {class_names!r}. Pass a list of names.")
    if class_names is None:
        class_names = find_class_names(dirname, split, cache)
    if numbers := [label for label in class_names if not isinstance(label, str)]:
        raise InputError(
            f"The class name {numbers[0]!r} is not text. Put it in quotes, as in '{numbers[0]}', "
            "in DATASETS.VOC.CLASS_NAMES or class_names."
        )
    MetadataCatalog.get(name).set(
        thing_classes=list(class_names),
        dirname=dirname,
        split=split,
        year=int(year),
        evaluator_type="pascal_voc",
    )
    DatasetCatalog.register(name, VOCEntry(name, cache))


@lru_cache(maxsize=1)
def _cache_of(voc_settings: str) -> AnnotationCache:
    """The splits of one config share their parsed files."""
    return AnnotationCache()


def is_coco_path(name: str) -> bool:
    return name.lower().endswith(".json")


def register_coco_file(name: str, image_root: str) -> None:
    """Read the COCO file whose path is ``name``, and register it under that name."""
    entry = COCOEntry(name, image_root)
    entry.settings = image_root
    MetadataCatalog.pop(name, None)
    MetadataCatalog.get(name).set(**entry.file.metadata)
    DatasetCatalog.data[name] = entry


def _entry_from_metadata(name: str) -> VOCEntry:
    metadata = MetadataCatalog.get(name)
    if lacking := [k for k in ("dirname", "split", "thing_classes") if metadata.get(k) is None]:
        raise InputError(
            f"{name!r} is not a VOC data set: its metadata lacks {', '.join(lacking)}. Register "
            "it with register_voc."
        )
    return VOCEntry(name)


def adopt(name: str) -> None:
    """Make a name load as it does in a YAML config, without that config's settings.

    The path of a JSON file becomes a COCO set. A set that detectron2's VOC loader would read, such
    as voc_2007_test, goes to our reader, and its other loaders read their set only once.
    """
    entry = DatasetCatalog.data.get(name)
    module = getattr(entry, "__module__", None) or ""
    if entry is None and is_coco_path(name):
        register_coco_file(name, "")
    elif isinstance(entry, DeferredEntry):
        entry.register()
    elif module == pascal_voc.__name__:
        DatasetCatalog.data[name] = _entry_from_metadata(name)
        if MetadataCatalog.get(name).get("evaluator_type") is None:
            MetadataCatalog.get(name).evaluator_type = "pascal_voc"
    elif module.startswith("detectron2.data.datasets."):
        DatasetCatalog.data[name] = StockEntry(entry)


def voc_ground_truth(name: str) -> Records:
    """The set's dicts with their "difficult" flags, which other people's loaders drop."""
    adopt(name)
    source = source_of(name)
    if isinstance(DatasetCatalog.data.get(source), VOCEntry):
        return DatasetCatalog.get(name)
    records = _entry_from_metadata(source)()
    if source == name:
        return records
    ids = {str(record["image_id"]) for record in DatasetCatalog.get(name)}
    return [record for record in records if record["image_id"] in ids]


def prepare_dataset(cfg: CfgNode, name: str) -> Prepared:
    """Make a name of DATASETS.TRAIN or TEST loadable, or say why it is not.

    The name stays the entire set. If DATASETS.HOLDOUT divides it, the result names its parts.
    """
    cfg = editable_copy(cfg)
    datasets = cfg.DATASETS
    if not isinstance(name, str):
        raise InputError(f"The data set name {name!r} is not text. Put it in quotes.")
    check_share(datasets.HOLDOUT)
    if source_of(name) == name:
        _register(name, datasets.VOC, datasets.COCO.IMAGE_ROOT)
    if datasets.HOLDOUT and name in datasets.TRAIN and name in datasets.TEST:
        return Prepared(*register_parts(name, datasets.HOLDOUT), cfg)
    return Prepared(name, name, cfg)


def with_holdout_parts(cfg: CfgNode) -> CfgNode:
    """A copy whose DATASETS names the two parts of each set that DATASETS.HOLDOUT divides.

    Any loader or evaluator that reads those names, not only ours, then gets its own part.
    """
    new = editable_copy(cfg)
    names = new.DATASETS
    both = set(names.TRAIN) & set(names.TEST) if names.HOLDOUT else ()
    parts = {name: prepare_dataset(cfg, name) for name in both}
    names.TRAIN = tuple(parts[name].train if name in parts else name for name in names.TRAIN)
    names.TEST = tuple(parts[name].test if name in parts else name for name in names.TEST)
    return new


def _register(name: str, voc: CfgNode, image_root: str) -> None:
    is_coco = is_coco_path(name)
    settings = image_root if is_coco else voc
    registered_with = getattr(DatasetCatalog.data.get(name), "settings", None)
    if registered_with not in (None, settings) and (is_coco or voc.ROOT):
        DatasetCatalog.remove(name)  # it was registered for another config, as in a sweep
        MetadataCatalog.remove(name)
    if name in DatasetCatalog:
        adopt(name)
    elif is_coco:
        register_coco_file(name, image_root)
    elif voc.ROOT:
        cache = _cache_of(str(voc))
        _register_voc(name, voc.ROOT, name, voc.YEAR, voc.CLASS_NAMES or None, cache)
        DatasetCatalog.data[name].settings = voc
    else:
        close = difflib.get_close_matches(name, list(DatasetCatalog), 3, 0.7)
        raise InputError(
            f"The data set {name!r} is not registered. Give the path of a COCO .json file, set "
            "DATASETS.VOC.ROOT if it is a split of a VOC-format folder, or --import the module "
            f"that registers it.{f' Similar names: {some(close)}.' if close else ''}"
        )
