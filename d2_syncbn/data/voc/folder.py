"""Finding the images, annotation files and splits of a VOC-format folder."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ...core.errors import InputError, format_list
from ..images import IMAGE_SUFFIXES, find_files
from ..text import brief, fold
from .split_file import read_lines, resolve_lines

_USUAL_SPLITS = ("train", "trainval", "valid", "val", "test")


def _subfolder(parent: Path, *names: str) -> Path | None:
    try:
        children = sorted(child.name for child in os.scandir(parent) if child.is_dir())
    except OSError as error:
        raise InputError(f"{parent} cannot be listed ({error.strerror}). Check it.") from None
    found = {name.lower(): parent / name for name in children}
    return next((found[name.lower()] for name in names if name.lower() in found), None)


def _split_files(root: Path) -> dict[str, Path]:
    if not root.is_dir():
        raise InputError(
            f"The data set folder {root} does not exist. Check DATASETS.VOC.ROOT, or for a "
            f"built-in name set DETECTRON2_DATASETS to the folder that holds {root.name}."
        )
    sets = _subfolder(root, "ImageSets")
    if sets is None:
        return {}
    folder = _subfolder(sets, "Main") or sets
    files = sorted(folder.iterdir())
    return {f.stem: f for f in files if f.suffix.lower() == ".txt" and not f.name.startswith(".")}


def _split_folders(root: Path) -> list[str]:
    """The splits that are subfolders, as root/train/images or as root/images/train."""
    parents = (root, _image_folder(root))
    names = ("train", "valid", "val", "test")
    return [name for name in names if any(_subfolder(parent, name) for parent in parents)]


def _image_folder(base: Path) -> Path:
    return _subfolder(base, "JPEGImages", "images") or base


def _annotation_folders(base: Path, split: str | None) -> Iterator[Path]:
    """The usual places of XML files, or their subfolders for ``split`` where they have one."""
    for name in ("Annotations", "labels"):
        folder = _subfolder(base, name)
        if folder is not None:
            of_split = _subfolder(folder, split) if split else None
            yield of_split or folder


def _only_xml_folder(base: Path, split: str | None) -> Path | None:
    """The one subfolder that has XML files and no images, whatever it is called."""
    folders = [path for path in sorted(base.iterdir()) if path.is_dir()]
    found = [path for path in folders if any(find_files(path, (".xml",)))]
    if len(found) != 1 or any(find_files(found[0], IMAGE_SUFFIXES)):
        return None
    return (split and _subfolder(found[0], split)) or found[0]


def list_splits(dirname: str | os.PathLike[str]) -> list[str]:
    """The folder's splits, without per-class lists such as car_train."""
    root = Path(dirname).expanduser()
    files = _split_files(root)
    splits: dict[str, None] = {}
    for name in files:
        last = name.rpartition("_")[2]
        without_class = name.partition("_")[2]
        is_per_class = name != last and (last in files or without_class in files)
        if not is_per_class:
            splits[last if last in _USUAL_SPLITS else name] = None
    return list(splits) or _split_folders(root) or ["all"]


def _lists_of(split: str, root: Path, files: dict[str, Path]) -> list[Path]:
    """The split's own file, a list file given by its path, or VoTT's one file for each class."""
    if split in files:
        return [files[split]]
    for path in (Path(split).expanduser(), root / split):
        if (path.suffix or os.sep in split) and os.path.isfile(path):
            return [path]
    if split.lower().endswith(".txt"):
        raise InputError(
            f"The list file {brief(split, 200)} does not exist, here or in {root}. Check its path."
        )
    is_usual = split in _USUAL_SPLITS
    return [path for name, path in files.items() if is_usual and name.endswith(f"_{split}")]


class _Files:
    """The files of some types under a folder, by their path without its suffix."""

    def __init__(self, folder: Path, suffixes: tuple[str, ...]) -> None:
        self.folder = folder
        self.by_id: dict[str, list[Path]] = defaultdict(list)
        for image_id, path in find_files(folder, suffixes):
            self.by_id[image_id].append(path)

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
        files = _split_files(self.root)
        folders = _split_folders(self.root)
        self.lists = _lists_of(split, self.root, files)
        outer = None  # as in root/train/images
        inner = None  # as in root/images/train
        if not files and not self.lists:
            outer = _subfolder(self.root, split)
            inner = None if outer else _subfolder(_image_folder(self.root), split)
        own_folder = outer or inner
        if not (self.lists or own_folder) and (files or folders):
            raise InputError(
                f"{self.root} has no split {split!r}. Use one of "
                f"{format_list(list_splits(self.root), 8)}."
            )
        self.is_entire_folder = not self.lists and own_folder is None
        base = outer or self.root
        self.images = _Files(inner or _image_folder(base), IMAGE_SUFFIXES)
        candidates = _annotation_folders(base, split if inner else None)
        for candidate in (*candidates, self.images.folder, inner or base):
            self.annotations = _Files(candidate, (".xml",))
            if self.annotations.by_id:  # labels/ may hold another format
                break
        if not any(map(self.images.match, self.annotations.by_id)):
            only = _only_xml_folder(base, split if inner else None)
            self.annotations = _Files(only, (".xml",)) if only else self.annotations
        self._shares_annotations = inner is not None and self.annotations.folder.name != inner.name
        self._has_own_folder = own_folder is not None

    def ids(self) -> Counter[str]:
        """The split's image ids in order, and how often each is listed."""
        if not self.lists:
            unmatched = (i for i in self.annotations.by_id if self.images.match(i) is None)
            extra = () if self._shares_annotations else unmatched
            return Counter(sorted([*self.images.by_id, *extra]))
        ids: Counter[str] = Counter()
        for path in self.lists:  # the files of two classes list the same image, which is no repeat
            ids |= resolve_lines(read_lines(path), self._match)
        return ids

    def _match(self, image_id: str) -> str | None:
        return self.images.match(image_id) or self.annotations.match(image_id)

    def check_names_pair_up(self) -> None:
        xml_ids = self.annotations.by_id
        if self.images.by_id and xml_ids and not any(map(self.images.match, xml_ids)):
            raise InputError(
                f"No XML file in {self.annotations.folder} is named after an image in "
                f"{self.images.folder}: {format_list(xml_ids, 3)}. Name a.jpg's file a.xml."
            )

    def all_annotation_files(self) -> list[Path]:
        """The XML files of every split, so that all splits find the same classes."""
        files = _Files(self.root, (".xml",)) if self._has_own_folder else self.annotations
        return [path for paths in files.by_id.values() for path in paths]
