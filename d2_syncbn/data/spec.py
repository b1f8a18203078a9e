"""Entries of detectron2's ``DatasetCatalog`` that read their set once."""

import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.utils.file_io import PathManager

from ..compat import silence_iopath
from .coco.reader import read_coco, temporary_json
from .voc.reader import AnnotationCache, read_voc

Records = list[dict[str, Any]]


class Entry:
    """Reads and warns at the first call, and gives each caller its own copy."""

    settings: object = None  # the part of a config that registered it, if one did
    _pickled: bytes | None = None

    def __call__(self) -> Records:
        if self._pickled is None:
            silence_iopath()
            self._pickled = pickle.dumps(self._read())
        return pickle.loads(self._pickled)

    def _read(self) -> Records:
        raise NotImplementedError


class DeferredEntry(Entry):
    """Holds a name until its set is needed. ``register`` then puts the real entry in its place."""

    def __init__(self, name: str, register: Callable[[], None]) -> None:
        self._name, self.register = name, register

    def __call__(self) -> Records:
        self.register()
        return DatasetCatalog.get(self._name)


class StockEntry(Entry):
    """One of detectron2's own loaders, such as that of ``register_coco_instances``."""

    def __init__(self, load: Callable[[], Records]) -> None:
        self._load = load

    def _read(self) -> Records:
        return self._load()


class VOCEntry(Entry):
    def __init__(self, name: str, cache: AnnotationCache | None = None) -> None:
        metadata = MetadataCatalog.get(name)
        self._name, self._cache = name, cache
        self._dirname, self._split = metadata.dirname, metadata.split
        self._class_names: Sequence[str] = list(metadata.thing_classes)

    def _read(self) -> Records:
        folder, cache = PathManager.get_local_path(self._dirname), self._cache or AnnotationCache()
        records, findings = read_voc(folder, self._split, self._class_names, cache)
        findings.warn(self._name)
        self._cache = None
        return records


class COCOEntry(Entry):
    """A COCO file that is named by its path. Building the entry reads the file, for its classes."""

    def __init__(self, name: str, image_root: str) -> None:
        silence_iopath()
        self._path = Path(PathManager.get_local_path(name)).expanduser()
        self.file = read_coco(self._path, image_root)
        self.file.findings.warn(name)

    def _read(self) -> Records:
        with temporary_json(self.file.text, self._path.name) as path:
            records = load_coco_json(path, "")
        contiguous = self.file.metadata["thing_dataset_id_to_contiguous_id"]
        for obj in (obj for record in records for obj in record["annotations"]):
            obj["category_id"] = contiguous[obj["category_id"]]
        return records
