"""Putting VOC-format folders into detectron2's catalogs."""

import os
import pickle
from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import pascal_voc
from detectron2.utils.file_io import PathManager

from ..compat import get_logger
from ..config import editable_copy
from ..core.errors import InputError
from .voc.reader import find_class_names, read_voc

logger = get_logger(__name__)


class _VOCLoader:
    """A catalog entry. It reads and warns once, and gives each caller its own copy."""

    def __init__(self, name: str, dirname: str, split: str, class_names: Sequence[str]) -> None:
        self.name, self.source = name, (dirname, split, list(class_names))
        self.config: CfgNode | None = None  # the DATASETS.VOC that registered it, if one did
        self._pickled: bytes | None = None

    def __call__(self) -> list[dict[str, Any]]:
        if self._pickled is None:
            dirname, split_name, class_names = self.source
            split = read_voc(PathManager.get_local_path(dirname), split_name, class_names)
            if split.notes:
                logger.warning(f"Data set {self.name!r} has:\n{split.summary()}")
            self._pickled = pickle.dumps(split.dicts)
        return pickle.loads(self._pickled)


def register_voc(
    name: str,
    dirname: str | os.PathLike[str],
    split: str,
    year: int = 2012,
    class_names: Sequence[str] | None = None,
) -> None:
    """Register one split of a VOC-format folder for training and evaluation.

    Args:
        split: a file of ImageSets/Main without ".txt", or a subfolder. In a folder that has
            neither, the split "all" is every image.
        year: 2007 is evaluated with 11-point AP, any other year with all-point AP.
        class_names: in the order of their ids. By default they are found in the annotation files
            of the whole folder, now, and sorted.
    """
    if name in DatasetCatalog:
        raise InputError(f"A data set named {name!r} is already registered. Choose another name.")
    if isinstance(class_names, str):
        raise InputError(f"class_names is the string {class_names!r}. Pass a list of names.")
    dirname = os.fspath(dirname)
    if class_names is None:
        class_names = find_class_names(dirname, split)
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
    DatasetCatalog.register(name, _VOCLoader(name, dirname, split, class_names))


def _loader_from_metadata(name: str) -> _VOCLoader:
    metadata = MetadataCatalog.get(name)
    if lacking := [k for k in ("dirname", "split", "thing_classes") if metadata.get(k) is None]:
        raise InputError(
            f"{name!r} is not a VOC data set: its metadata lacks {', '.join(lacking)}. Register "
            "it with register_voc."
        )
    return _VOCLoader(name, metadata.dirname, metadata.split, metadata.thing_classes)


def adopt(name: str) -> None:
    """Give a set that detectron2's VOC loader would read, such as voc_2007_test, to ours."""
    if getattr(DatasetCatalog.data.get(name), "__module__", None) == pascal_voc.__name__:
        DatasetCatalog.remove(name)
        DatasetCatalog.register(name, _loader_from_metadata(name))
        if MetadataCatalog.get(name).get("evaluator_type") is None:
            MetadataCatalog.get(name).evaluator_type = "pascal_voc"


def is_voc(name: str) -> bool:
    return isinstance(DatasetCatalog.data.get(name), _VOCLoader)


def voc_ground_truth(name: str) -> list[dict[str, Any]]:
    """The set's dicts with their "difficult" flags, which other people's loaders drop."""
    adopt(name)
    return DatasetCatalog.get(name) if is_voc(name) else _loader_from_metadata(name)()


def prepare_dataset(cfg: CfgNode, name: str) -> None:
    """Make a name of DATASETS.TRAIN or TEST loadable, or say why it is not."""
    voc = editable_copy(cfg).DATASETS.VOC
    if getattr(DatasetCatalog.data.get(name), "config", None) not in (None, voc) and voc.ROOT:
        DatasetCatalog.remove(name)  # a split of another config's folder, as in a sweep
        MetadataCatalog.remove(name)
    if name in DatasetCatalog:
        adopt(name)
    elif voc.ROOT:
        register_voc(name, voc.ROOT, name, voc.YEAR, voc.CLASS_NAMES or None)
        DatasetCatalog.data[name].config = voc
    else:
        raise InputError(
            f"The data set {name!r} is not registered. Register it, or set DATASETS.VOC.ROOT if it "
            f"is a split of a VOC-format folder. Registered: {', '.join(sorted(DatasetCatalog))}."
        )
