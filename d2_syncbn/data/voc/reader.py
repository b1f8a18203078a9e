"""The one VOC reader behind both training and evaluation."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.structures import BoxMode

from ...core.errors import InputError, format_list
from ...progress import Progress
from ..findings import Findings
from ..geometry import (
    Box,
    Convention,
    Note,
    clip_box,
    enclosing_box,
    order_corners,
    rotate_box,
)
from ..images import ImageHeader, read_header
from ..text import brief, class_name, fold
from .folder import VOCFolder, list_splits
from .xml import VOCAnnotation, VOCObject, read_annotation


class AnnotationCache:
    """Parsed XML files, so that finding the classes and reading each split parse a file once."""

    def __init__(self) -> None:
        self._parsed: dict[str, tuple[tuple[int, int], VOCAnnotation]] = {}
        self.spellings: Counter[str] = Counter()  # of the entire folder, once its classes are found

    def read(self, path: Path, *, keep: bool = False) -> VOCAnnotation:
        if not (keep or self._parsed):
            return read_annotation(path)
        try:
            status = path.stat()
        except OSError:
            return read_annotation(path)  # which says what is wrong
        key = str(path)
        version = (status.st_mtime_ns, status.st_size)
        if key not in self._parsed or self._parsed[key][0] != version:
            self._parsed[key] = version, read_annotation(path)
        return self._parsed[key][1]


def find_class_names(
    dirname: str | os.PathLike[str], split: str, cache: AnnotationCache | None = None
) -> list[str]:
    """The classes of the entire folder in alphabetical order, each in its commonest spelling."""
    cache = cache or AnnotationCache()
    cache.spellings = Counter()
    files = VOCFolder(dirname, split).all_annotation_files()
    for path in Progress(files, f"Finding the classes of {dirname}"):
        with suppress(InputError):  # `read_voc` reports the broken files of a split in use
            cache.spellings.update(obj.name for obj in cache.read(path, keep=True).objects)
    commonest: dict[str, str] = {}
    for name, _ in cache.spellings.most_common():
        commonest.setdefault(fold(name), name)
    return [commonest[key] for key in sorted(commonest)]


class ClassIndex:
    """Gives a name in a file its class id: by its exact spelling, or else ignoring case."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(names)
        self._exact = {class_name(name): number for number, name in enumerate(names)}
        if len(self._exact) != len(names):
            raise InputError(
                f"The class names {brief(self._names, 400)} repeat a name. List each once."
            )
        self._folded: dict[str, list[int]] = defaultdict(list)
        for number, name in enumerate(names):
            self._folded[fold(name)].append(number)
        self._seen: dict[int, dict[str, None]] = defaultdict(dict)

    def id_of(self, name: str) -> int:
        ids = [self._exact[name]] if name in self._exact else self._folded.get(fold(name), [])
        if len(ids) > 1:
            raise InputError(
                f"the class {brief(name)!r} could be any of "
                f"{format_list(brief(self._names[n]) for n in ids)}. Spell it as one of them."
            )
        if not ids:
            raise InputError(
                f"unknown class {brief(name)!r}. Fix it, or add it to the class names "
                f"({format_list(map(brief, self._names), 20)})."
            )
        self._seen[ids[0]][name] = None
        return ids[0]

    def merges(self, elsewhere: Iterable[str]) -> list[str]:
        """The spellings that are taken as one class, of those seen so far and in other splits."""
        for name in elsewhere:
            with suppress(InputError):
                self.id_of(name)
        return [" = ".join(map(repr, names)) for names in self._seen.values() if len(names) > 1]


def read_voc(
    dirname: str | os.PathLike[str], split: str, class_names: Sequence[str], cache: AnnotationCache
) -> tuple[list[dict[str, Any]], Findings]:
    """A split's data set dicts, whose annotations also have "difficult", and what was fixed.

    A dict's "unclipped" holds its annotations for scoring.

    Raises one `InputError` that lists the bad files, each with its cause.
    """
    folder = VOCFolder(dirname, split)
    folder.check_names_pair_up()
    findings = Findings(f"Split {split!r} of {folder.root}")
    classes = ClassIndex(class_names)
    convention = Convention()
    reader = _Reader(folder, classes, cache, findings, convention)
    if folder.is_entire_folder and split != "all":
        findings.note(f"no split files, so {split!r} is the entire folder", folder.root)
    ids = folder.ids()
    images = []
    for image_id in Progress(ids, f"Reading split {split!r}"):
        if ids[image_id] > 1:
            findings.note("repeated ids, used once", image_id)
        try:
            images.append(reader.open(image_id))
        except InputError as error:
            findings.error(error)
    if not convention.is_known and any(image.header.is_turned for image in images):
        _observe_all_splits(folder.root, cache, convention)
    convention.check(findings)
    findings.raise_errors()
    dicts = [reader.record(image) for image in images]
    if not dicts:
        empty = format_list(folder.lists) or folder.images.folder
        raise InputError(f"Split {split!r} has no images: {empty} is empty.")
    for spellings in classes.merges(cache.spellings):
        findings.note("spellings merged into one class; name both to keep them apart", spellings)
    return dicts, findings


def _observe_all_splits(root: Path, cache: AnnotationCache, convention: Convention) -> None:
    for split in list_splits(root):
        folder = VOCFolder(root, split)
        for image_id in folder.ids():
            with suppress(InputError, IndexError):  # a split that is not in use may be broken
                size = cache.read(folder.annotations.find(image_id)[0]).size
                convention.observe(read_header(folder.images.find(image_id)[0]), size)


class _Image(NamedTuple):
    image_id: str
    header: ImageHeader
    xml: Path | None
    annotation: VOCAnnotation
    labels: list[int]


@dataclass
class _Reader:
    _folder: VOCFolder
    _classes: ClassIndex
    _cache: AnnotationCache
    _findings: Findings
    _convention: Convention

    def open(self, image_id: str) -> _Image:
        """A fault of the XML file is recorded, and one of the image raised."""
        xml = next(iter(self._folder.annotations.find(image_id)), None)
        annotation, labels = self._annotation(xml)
        header = read_header(self._choose_image(image_id, annotation))
        try:
            self._convention.observe(header, annotation.size)
        except InputError as error:
            raise InputError(f"{xml}: {error}") from None
        return _Image(image_id, header, xml, annotation, labels)

    def record(self, opened: _Image) -> dict[str, Any]:
        image_id, header, xml, annotation, labels = opened
        image = Path(header.file_name)
        note_image = partial(self._findings.note, where=image.name)
        turn = self._convention.pending_rotation(header, note_image)
        if xml is None:
            note_image("images with no XML file, taken to have no boxes")
        note = partial(self._findings.note, where=(xml or image).name)
        unclipped: list[dict[str, Any]] = [
            {
                "category_id": label,
                "bbox": _box(obj, header.shown, turn, note),
                "difficult": obj.difficult,
            }
            for obj, label in zip(annotation.objects, labels)
        ]
        objects = []
        for obj in unclipped:
            box = clip_box(obj["bbox"], header.shown, note)
            if box:
                objects.append({**obj, "bbox": list(box), "bbox_mode": BoxMode.XYXY_ABS})
        return {
            "file_name": header.file_name,
            "image_id": image_id,
            "height": header.shown[1],
            "width": header.shown[0],
            "annotations": objects,
            "unclipped": unclipped,
        }

    def _annotation(self, xml: Path | None) -> tuple[VOCAnnotation, list[int]]:
        if xml is not None:
            try:
                annotation = self._cache.read(xml)
                return annotation, [self._classes.id_of(obj.name) for obj in annotation.objects]
            except InputError as error:
                self._findings.error(f"{xml}: {error}")
        return VOCAnnotation("", None, []), []

    def _choose_image(self, image_id: str, annotation: VOCAnnotation) -> Path:
        images = self._folder.images.find(image_id)
        if not images:
            raise InputError(
                f"{self._folder.images.folder}/{brief(image_id)}.*: the image is missing. Add it, "
                f"or take {brief(image_id)!r} out of the split."
            )
        named = [path for path in images if fold(path.name) == fold(annotation.filename)]
        if len(named or images) > 1:
            raise InputError(f"{format_list(images)}: several images have this id. Keep one.")
        return (named or images)[0]


def _box(obj: VOCObject, size: tuple[int, int], turn: int | None, note: Note) -> Box:
    x0, y0, x1, y1 = enclosing_box(order_corners(obj.box, note), obj.rotation, note)
    if x0 == x1 or y0 == y1:
        note("degenerate boxes, kept one pixel wide or high")
    box = (x0 - 1, y0 - 1, x1, y1)  # from inclusive 1-based pixels, as detectron2 converts them
    return box if turn is None else rotate_box(box, turn, size)
