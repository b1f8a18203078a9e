"""Finding the images, annotation files and splits of a VOC-format folder."""

import os
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from ...core.errors import InputError, some
from .xml import decode, fold

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
_LAST_COLUMN = re.compile(r"[\s,;]+[-+]?[01]$")


def _subfolder(parent: Path, *names: str) -> Path | None:
    found = {child.name.lower(): child for child in sorted(parent.iterdir()) if child.is_dir()}
    return next((found[name.lower()] for name in names if name.lower() in found), None)


def _split_files(root: Path) -> dict[str, Path]:
    if not root.is_dir():
        raise InputError(
            f"The data set folder {root} does not exist. Check DATASETS.VOC.ROOT, or for a "
            f"built-in name set DETECTRON2_DATASETS to the folder that holds {root.name}."
        )
    sets = _subfolder(root, "ImageSets")
    files = sorted((_subfolder(sets, "Main") or sets).iterdir()) if sets else []
    return {f.stem: f for f in files if f.suffix.lower() == ".txt" and not f.name.startswith(".")}


def _split_folders(root: Path) -> list[str]:
    """Both root/train/images and root/images/train are in use."""
    parents = (root, _image_folder(root))
    names = ("train", "valid", "val", "test")
    return [name for name in names if any(_subfolder(parent, name) for parent in parents)]


def _image_folder(base: Path) -> Path:
    return _subfolder(base, "JPEGImages", "images") or base


def list_splits(dirname: str | os.PathLike[str]) -> list[str]:
    """The folder's splits, without per-class lists such as car_train."""
    root = Path(dirname).expanduser()
    files = _split_files(root)
    main = [name for name in files if name.partition("_")[2] not in files]
    return main or _split_folders(root) or ["all"]


class _Files:
    """The files of some types under a folder, by their path without its suffix."""

    def __init__(self, folder: Path, suffixes: tuple[str, ...]) -> None:
        self.folder = folder
        self.by_id: dict[str, list[Path]] = defaultdict(list)
        for parent, folders, names in os.walk(folder, followlinks=True):
            # Left behind by macOS and Jupyter, with copies that are not data.
            folders[:] = sorted(f for f in folders if not f.startswith((".", "__MACOSX")))
            prefix = Path(parent).relative_to(folder).as_posix()
            for name in sorted(names):
                stem, suffix = os.path.splitext(name)
                if suffix.lower() in suffixes and not name.startswith("."):
                    image_id = stem if prefix == "." else f"{prefix}/{stem}"
                    self.by_id[image_id].append(Path(parent, name))

    @cached_property
    def _by_folded_id(self) -> dict[str, list[str]]:
        ids = defaultdict(list)
        for image_id in self.by_id:
            ids[fold(image_id)].append(image_id)
        return ids

    def match(self, image_id: str) -> str | None:
        """The id as spelled on disk: sets made on Windows and macOS differ in case and form."""
        if image_id in self.by_id:
            return image_id
        spellings = self._by_folded_id.get(fold(image_id), [])
        return spellings[0] if len(spellings) == 1 else None

    def find(self, image_id: str) -> list[Path]:
        return self.by_id.get(self.match(image_id) or "", [])


class VOCFolder:
    """One split of a folder. The layouts are in docs/data.md."""

    def __init__(self, dirname: str | os.PathLike[str], split: str) -> None:
        self.root = Path(dirname).expanduser()
        files, folders = _split_files(self.root), _split_folders(self.root)
        self.split_file = files.get(split)
        outer = None if files else _subfolder(self.root, split)
        inner = None if files or outer else _subfolder(_image_folder(self.root), split)
        own_folder = outer or inner
        if not (self.split_file or own_folder) and (files or folders):
            raise InputError(
                f"{self.root} has no split {split!r}. Use one of {some(list_splits(self.root), 8)}."
            )
        self.is_whole_folder = self.split_file is None and own_folder is None
        base = outer or self.root
        self.images = _Files(inner or _image_folder(base), _IMAGE_SUFFIXES)
        places = [_subfolder(base, name) for name in ("Annotations", "labels")]
        if inner:
            places = [place and (_subfolder(place, split) or place) for place in places]
        for place in filter(None, (*places, self.images.folder, inner or base)):
            self.annotations = _Files(place, (".xml",))
            if self.annotations.by_id:  # labels/ may hold another format
                break
        self._shares_annotations = inner is not None and self.annotations.folder.name != inner.name
        self._has_own_folder = own_folder is not None

    def ids(self) -> list[str]:
        """The split's image ids in order, repeats included."""
        if self.split_file is None:
            unmatched = (i for i in self.annotations.by_id if self.images.match(i) is None)
            return sorted([*self.images.by_id, *(() if self._shares_annotations else unmatched)])
        try:
            text = decode(self.split_file.read_bytes())
        except InputError as error:
            raise InputError(f"{self.split_file}: {error}") from None
        lines = (line.replace("\ufeff", "").strip().strip("\x1a") for line in text.splitlines())
        return [self._resolve(line) for line in lines if line]

    def _resolve(self, line: str) -> str:
        """Ids may hold spaces and dots, so the files decide what is a column or an extension."""
        readings = []
        for text in (line, _LAST_COLUMN.sub("", line)):
            text = text.strip('"').replace("\\", "/")
            stem, suffix = os.path.splitext(text)
            readings += [text, stem] if suffix.lower() in (*_IMAGE_SUFFIXES, ".xml") else [text]
        for reading in (*readings, *(text.rpartition("/")[2] for text in readings)):
            if found := self.images.match(reading) or self.annotations.match(reading):
                return found
        return readings[-1]

    def check_names_pair_up(self) -> None:
        xml_ids = self.annotations.by_id
        if self.images.by_id and xml_ids and not any(map(self.images.match, xml_ids)):
            raise InputError(
                f"No XML file in {self.annotations.folder} is named after an image in "
                f"{self.images.folder}: {some(xml_ids, 3)}. Name a.jpg's file a.xml."
            )

    def all_annotation_files(self) -> list[Path]:
        """Those of every split, so that all splits find the same classes."""
        files = _Files(self.root, (".xml",)) if self._has_own_folder else self.annotations
        return [path for paths in files.by_id.values() for path in paths]
