"""DATASETS.HOLDOUT: dividing one data set into a training part and a held-out part."""

import hashlib
import os
import unicodedata
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog

from ..core.errors import InputError
from .images import plain_path
from .spec import COCOEntry, Entry, Records

_SUFFIXES = (" (training part)", " (held out)")


def part_names(name: str) -> tuple[str, str]:
    return name + _SUFFIXES[0], name + _SUFFIXES[1]


def without_part(name: str) -> str:
    return name.removesuffix(_SUFFIXES[0]).removesuffix(_SUFFIXES[1])


def source_of(name: str) -> str:
    """The set that ``name`` is a part of, or else ``name`` itself."""
    entry = DatasetCatalog.data.get(name)
    return entry.source if isinstance(entry, PartEntry) else name


def check_share(share: object, key: str = "DATASETS.HOLDOUT") -> None:
    if not isinstance(share, int | float) or not 0 <= share < 1:
        raise InputError(f"{key} is {share!r}. Give a share from 0 to below 1, such as 0.2.")


def register_parts(name: str, share: float) -> tuple[str, str]:
    """Register the two parts of a registered set, with its metadata, and return their names."""
    source = DatasetCatalog.data[name]
    for part, is_held_out in zip(part_names(name), (False, True)):
        if getattr(DatasetCatalog.data.get(part), "settings", None) == (source, share):
            continue
        entry = PartEntry(name, share, is_held_out)
        entry.settings = (source, share)
        entry()  # a set may tell its classes only once it is read
        metadata = MetadataCatalog.get(name).as_dict()
        # json_file describes the entire set, so another evaluator must not score against it.
        copied = {key: value for key, value in metadata.items() if key not in ("name", "json_file")}
        MetadataCatalog.pop(part, None)
        MetadataCatalog.get(part).set(**copied)
        DatasetCatalog.data[part] = entry
    return part_names(name)


class PartEntry(Entry):
    def __init__(self, source: str, share: float, is_held_out: bool) -> None:
        self.source, self._share, self._is_held_out = source, share, is_held_out

    def _read(self) -> Records:
        records = DatasetCatalog.get(self.source)
        part = [r for r in records if (self._position(r) < self._share) == self._is_held_out]
        if not part:
            use, change = ("testing", "Raise") if self._is_held_out else ("training", "Lower")
            raise InputError(
                f"A HOLDOUT of {self._share} leaves none of the {len(records)} "
                f"images of {self.source!r} for {use}. {change} it, or add images."
            )
        return part

    def _position(self, record: dict[str, Any]) -> float:
        """A number in [0, 1) that depends on this image's id alone."""
        if isinstance(DatasetCatalog.data[self.source], COCOEntry):
            # Tools renumber the images at each export, so the name is the id that lasts.
            root = MetadataCatalog.get(self.source).image_root
            name = os.path.splitext(os.path.relpath(plain_path(record["file_name"]), root))[0]
        elif "image_id" in record:
            name = str(record["image_id"])
        else:
            name = os.path.basename(record["file_name"])
        text = unicodedata.normalize("NFC", name).encode(errors="backslashreplace")
        return int.from_bytes(hashlib.sha256(text).digest()[:6], "big") / 2**48
