"""Putting VOC folders, COCO files and their held-out parts into detectron2's catalogs."""

import difflib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import pascal_voc

from ..config import editable_copy
from ..core.errors import InputError, format_list
from .keypoints import checked_pairs
from .spec import PARTS, DatasetSpec, without_part
from .voc.reader import AnnotationCache, find_class_names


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
    if name in DatasetCatalog:
        raise InputError(f"A data set named {name!r} is already registered. Choose another name.")
    spec = _voc_spec(name, os.fspath(dirname), split, year, class_names)
    if class_names is None:
        spec = replace(spec, classes=tuple(find_class_names(dirname, split, spec.xml_files)))
    install(spec)


def _voc_spec(name: str, folder: Any, split: str, year: int, classes: Any) -> DatasetSpec:
    if isinstance(classes, str):
        raise InputError(f"class_names is the string {classes!r}. Pass a list of names.")
    numbers = [label for label in classes or () if not isinstance(label, str)]
    if numbers:
        raise InputError(
            f"The class name {numbers[0]!r} is not text. Put it in quotes, as in '{numbers[0]}', "
            "in DATASETS.VOC.CLASS_NAMES or class_names."
        )
    siblings = (spec.xml_files for spec in registered_specs() if spec.source == folder)
    if classes is not None:
        classes = tuple(classes)
    files = next(siblings, None) or AnnotationCache()
    return DatasetSpec(name, "voc", folder, split, int(year), classes, xml_files=files)


def registered_specs() -> list[DatasetSpec]:
    return [entry for entry in DatasetCatalog.data.values() if isinstance(entry, DatasetSpec)]


def spec_of(name: str) -> DatasetSpec | None:
    entry = DatasetCatalog.data.get(name)
    return entry if isinstance(entry, DatasetSpec) else None


def format_of(name: str) -> str:
    """The ``format`` of the set's `DatasetSpec`."""
    return getattr(spec_of(name), "format", "function")


def install(spec: DatasetSpec) -> None:
    """Put ``spec`` and its metadata in the catalogs. An equal one stays, with what it has read."""
    name = spec.name + PARTS.get(spec.part, "")
    old = spec_of(name)
    if old is not None and old == spec:
        spec = old
    if spec.part:
        spec()  # a set may tell its classes only once it is read
        # json_file describes the entire set, so another evaluator must not score against it.
        whole = MetadataCatalog.get(spec.name).as_dict()
        metadata = {key: value for key, value in whole.items() if key not in ("name", "json_file")}
    else:
        metadata = spec.metadata()
    if old not in (None, spec):  # it was registered for another config, as in a sweep
        MetadataCatalog.pop(name, None)
    vars(MetadataCatalog.get(name)).update(metadata)
    DatasetCatalog.data[name] = spec


def is_coco_path(name: str) -> bool:
    return name.lower().endswith(".json")


def ensure_registered(name: str) -> None:
    """Make a name load as it does in a config, without that config's settings.

    The path of a JSON file becomes a COCO set. A set that detectron2's VOC loader would read, such
    as voc_2007_test, goes to our reader, and its other loaders read their set only once.
    """
    entry = DatasetCatalog.data.get(name)
    module = getattr(entry, "__module__", None) or ""
    if entry is None and is_coco_path(name):
        install(DatasetSpec(name, "coco", name, from_config=True))
    elif module == pascal_voc.__name__:
        DatasetCatalog.data[name] = voc_spec_of(name)
        vars(MetadataCatalog.get(name)).setdefault("evaluator_type", "pascal_voc")
    elif module.startswith("detectron2.data.datasets."):
        DatasetCatalog.data[name] = DatasetSpec(name, "stock", entry)


def voc_spec_of(name: str) -> DatasetSpec:
    """Our reading of a VOC set that anybody registered. Other loaders drop "difficult" flags."""
    spec = spec_of(name)
    if spec is not None and spec.format == "voc":
        return spec
    metadata = MetadataCatalog.get(name)
    lacking = [k for k in ("dirname", "split", "thing_classes") if metadata.get(k) is None]
    if lacking:
        raise InputError(
            f"{name!r} is not a VOC data set: its metadata lacks {', '.join(lacking)}. Register "
            "it with register_voc."
        )
    classes = tuple(metadata.thing_classes)
    year = metadata.get("year", 2012)
    return DatasetSpec(name, "voc", metadata.dirname, metadata.split, year, classes)


@dataclass(frozen=True)
class Datasets:
    """What a config of either kind says about its data sets."""

    train: Sequence[str] = ()
    test: Sequence[str] = ()
    holdout: float = 0.0
    image_root: str = ""
    voc: CfgNode | None = None
    flip_pairs: Any = None

    def __post_init__(self) -> None:
        others = [name for name in (*self.train, *self.test) if not isinstance(name, str)]
        if others:
            raise InputError(f"The data set name {others[0]!r} is not text. Put it in quotes.")
        if not isinstance(self.holdout, int | float) or not 0 <= self.holdout < 1:
            raise InputError(
                f"DATASETS.HOLDOUT, or train.holdout, is {self.holdout!r}. Give a share from 0 to "
                "below 1, such as 0.2."
            )

    @classmethod
    def of(cls, cfg: CfgNode) -> "Datasets":
        cfg = editable_copy(cfg)
        node = cfg.DATASETS
        pairs = cfg.INPUT.KEYPOINT_FLIP_PAIRS
        return cls(node.TRAIN, node.TEST, node.HOLDOUT, node.COCO.IMAGE_ROOT, node.VOC, pairs)

    def part_name(self, name: str, use: str) -> str:
        """The catalog's name of what ``name`` stands for in the use "train" or "test"."""
        in_both = set(map(without_part, self.train)) & set(map(without_part, self.test))
        return name + PARTS[use] if self.holdout and name in in_both else name

    def names(self, use: str) -> tuple[str, ...]:
        return tuple(self.part_name(name, use) for name in getattr(self, use))

    def classes(self, kind: str = "thing") -> list[str] | None:
        """Those of the first training set, which is read if it does not tell them otherwise."""
        if not self.train:
            return None
        name = self.register(without_part(self.train[0]), "train")
        metadata = MetadataCatalog.get(name)
        if metadata.get(f"{kind}_classes") is None:
            DatasetCatalog.get(name)
        return metadata.get(f"{kind}_classes")

    def _classes_for(self, name: str) -> tuple[str, ...] | None:
        """What another file's classes are matched with. An evaluation may lack the training set."""
        if self.train and name != without_part(self.train[0]):
            with suppress(InputError, OSError, AssertionError):
                return tuple(map(str, self.classes() or ())) or None
        return None

    def register(self, name: str, use: str) -> str:
        """Make a name loadable, or say why it is not, and return its `part_name`."""
        name = self.part_name(name, use)
        whole = without_part(name)
        old = spec_of(whole)
        voc = self.voc
        is_ours = whole not in DatasetCatalog or (old is not None and old.from_config)
        if is_ours and is_coco_path(whole):
            spec = DatasetSpec(whole, "coco", whole, image_root=self.image_root, from_config=True)
            install(replace(spec, classes=self._classes_for(whole)))
        elif is_ours and voc is not None and voc.ROOT:
            spec = _voc_spec(whole, voc.ROOT, whole, voc.YEAR, voc.CLASS_NAMES or None)
            install(replace(spec, from_config=True))
        elif whole not in DatasetCatalog:
            close = difflib.get_close_matches(whole, list(DatasetCatalog), n=3, cutoff=0.7)
            hint = f" Similar names: {format_list(close)}." if close else ""
            raise InputError(
                f"The data set {whole!r} is not registered. Give the path of a COCO .json file, "
                "set DATASETS.VOC.ROOT if it is a split of a VOC-format folder, or --import the "
                f"module that registers it.{hint}"
            )
        ensure_registered(whole)
        if name != whole and (self.holdout or name not in DatasetCatalog):
            spec = spec_of(whole) or DatasetSpec(whole, "function", DatasetCatalog.data[whole])
            part = "train" if name.endswith(PARTS["train"]) else "test"
            install(replace(spec, share=self.holdout, part=part))
        metadata = vars(MetadataCatalog.get(name))
        if self.flip_pairs is not None and "keypoint_names" in metadata:
            metadata["keypoint_flip_map"] = checked_pairs(
                self.flip_pairs, metadata["keypoint_names"]
            )
        return name
