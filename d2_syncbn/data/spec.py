"""`DatasetSpec`: a value that says which data set is meant, and reads it once."""

import hashlib
import os
import pickle
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from detectron2.utils.file_io import PathManager

from ..compat import silence_iopath
from ..core.collector import collector_paused
from ..core.errors import InputError
from .coco.packed import unpack_labels
from .coco.reader import read_coco
from .image_set import source_names
from .images import plain_path
from .voc.reader import AnnotationCache, find_class_names, read_voc

Records = list[dict[str, Any]]

# What the catalog's name of each part of a divided set ends with.
PARTS = {"train": " (training part)", "test": " (held out)"}


def without_part(name: str) -> str:
    return name.removesuffix(PARTS["train"]).removesuffix(PARTS["test"])


def _unpickled(records: list[bytes]) -> Records:
    return list(map(pickle.loads, records))


def objects_of(records: Records) -> list[dict[str, Any]]:
    return [obj for record in records for obj in record.get("annotations", ())]


@dataclass(frozen=True)
class DatasetSpec:
    """An entry of detectron2's ``DatasetCatalog``. Each call gives its own copy of the records.

    Attributes:
        name: that of the entire set.
        format: "stock" is one of detectron2's loaders, and "function" a user's.
        source: a VOC folder, the path of a COCO file, or the function that loads the set.
        classes: the run's. None stands for those that the folder or the file has.
        part: "train" or "test" if this is a part of a set of which ``share`` is held out.
        from_config: whether a config made it, so that another config may replace it.
        contents: what has been read so far. A set and its parts share it.
    """

    name: str
    format: Literal["voc", "coco", "stock", "function"]
    source: Any
    split: str = ""
    year: int = 2012
    classes: tuple[str, ...] | None = None
    image_root: str = ""
    share: float = 0.0
    part: str = ""
    from_config: bool = False
    contents: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)
    xml_files: AnnotationCache = field(default_factory=AnnotationCache, compare=False, repr=False)

    @collector_paused()
    def __call__(self) -> Records:
        return _unpickled(self._read_part() if self.part else self._whole()["records"])

    def divide_by(self, keys_of: Callable[[list[str], list[str]], list[str]]) -> None:
        """Hold out by ``keys_of(names, paths)``, until the next run reads the set afresh."""
        records = _unpickled(self._whole()["records"])
        names = [self._lasting_name(record) for record in records]
        paths = [plain_path(record.get("file_name", "")) for record in records]
        self.contents["positions"] = list(map(_position, keys_of(names, paths)))

    def notes(self) -> dict[str, list[str]]:
        """The files of each kind of thing that the reader has warned of."""
        return self._whole().get("notes", {})

    def metadata(self) -> dict[str, Any]:
        """What a VOC or COCO set gives to ``MetadataCatalog``."""
        if self.format == "coco":
            return self._whole()["metadata"]
        where = {"dirname": self.source, "split": self.split, "year": self.year}
        return {**where, "thing_classes": self._class_names(), "evaluator_type": "pascal_voc"}

    def ground_truth(self) -> Any:
        """The entire set's labels for scoring, which are not clipped: VOC records or COCO JSON."""
        whole = self._whole()
        if self.format == "coco":
            return unpack_labels(_unpickled(whole["records"]), whole["truth"])
        return pickle.loads(whole["truth"])

    def _once(self, key: object, read: Callable[[], Any]) -> Any:
        if key not in self.contents:
            self.contents[key] = read()
        return self.contents[key]

    def _class_names(self) -> list[str]:
        if self.classes is not None:
            return list(self.classes)
        return self._once(
            "classes", lambda: find_class_names(self.source, self.split, self.xml_files)
        )

    def _whole(self) -> dict[str, Any]:
        return self._once("whole", self._read)

    @collector_paused()
    def _read(self) -> dict[str, Any]:
        """Its "records" are pickled, each by itself."""
        silence_iopath()
        if callable(self.source):
            return {"records": list(map(pickle.dumps, self.source()))}
        path = Path(PathManager.get_local_path(self.source)).expanduser()
        metadata: dict[str, Any] = {}
        truth: Any
        if self.format == "voc":
            records, findings = read_voc(path, self.split, self._class_names(), self.xml_files)
            truth = pickle.dumps(
                {record["image_id"]: record.pop("unclipped") for record in records}
            )
            pickled = list(map(pickle.dumps, records))
        else:
            pickled, truth, metadata, findings = read_coco(path, self.image_root, self.classes)
        findings.warn(self.name)
        notes = dict(findings.notes)
        return {"records": pickled, "truth": truth, "metadata": metadata, "notes": notes}

    def _read_part(self) -> list[bytes]:
        pickled = self._whole()["records"]
        if "positions" not in self.contents:
            self.divide_by(source_names)
        is_held_out = self.part == "test"
        is_low = [position < self.share for position in self.contents["positions"]]
        part = [record for record, low in zip(pickled, is_low) if low == is_held_out]
        if not part:
            use, change = ("testing", "Raise") if is_held_out else ("training", "Lower")
            raise InputError(
                f"A HOLDOUT of {self.share} leaves none of the {len(pickled)} images of "
                f"{self.name!r} for {use}. {change} it, or add images."
            )
        return part

    def _lasting_name(self, record: dict[str, Any]) -> str:
        if self.format != "coco":
            return image_key(record)
        # Tools renumber the images at each export, so the name is the id that lasts.
        path = os.path.relpath(plain_path(record["file_name"]), self.metadata()["image_root"])
        return os.path.splitext(path)[0]


def _position(name: str) -> float:
    """A number in [0, 1) that depends on the name alone."""
    text = unicodedata.normalize("NFC", name).encode(errors="backslashreplace")
    first_48_bits = hashlib.sha256(text).digest()[:6]
    return int.from_bytes(first_48_bits, "big") / 2**48


def image_key(record: dict[str, Any]) -> str:
    if "image_id" in record:
        return str(record["image_id"])
    return os.path.basename(record["file_name"])
