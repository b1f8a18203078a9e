"""Checking a COCO file, and turning it into detectron2's records and the labels for scoring."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import InputError, format_list
from ...progress import Progress
from ..findings import Findings
from ..geometry import Convention, Note, check_in_pixels
from ..images import ImageHeader, read_header
from ..keypoints import flip_pairs
from ..text import brief, check_decoded, decode, read_bytes
from ..voc.other_formats import LABELME
from .fields import identifier, match_classes, numbers, read_categories
from .finder import ImageFinder
from .objects import complete, ordinary_object, written_box
from .packed import PackedLabels, Packer, as_object

MAX_JSON_BYTES = 2 << 30

# The classes that an LVIS image is known to lack, and those that it has not all labels of.
LVIS_KEYS = ("neg_category_ids", "not_exhaustive_category_ids")

Entry = dict[str, Any]


class COCOFile(NamedTuple):
    records: list[bytes]  # pickled
    labels: PackedLabels
    metadata: dict[str, Any]
    findings: Findings


def read_coco(path: Path, image_root: str, classes: Sequence[str] | None = None) -> COCOFile:
    """Raises one `InputError` that lists the bad entries, each with its cause.

    Args:
        classes: the run's. The file gets these, in this order, if it uses no others.
    """
    images, annotations, categories = _load(path)
    findings = Findings(str(path))
    used = set(map(str, (entry.get("category_id") for entry in annotations)))
    by_key = match_classes(read_categories(categories, used, findings), used, classes)
    reader = _Reader(by_key, annotations, findings)
    by_id, objects = _index(images, annotations, findings)
    del annotations  # each image's are freed once it has been read
    findings.raise_errors()
    finder = ImageFinder(path, image_root, [image["file_name"] for image in by_id.values()])
    headers = {}
    for image_id, image in Progress(by_id.items(), f"Reading {path}"):
        with findings.of(image["file_name"]):
            check_decoded(image["file_name"], 'the "file_name"')
            headers[image_id] = reader.open(image, finder.find(image["file_name"]))
    reader.convention.check(findings)
    has_text_ids = any(isinstance(image_id, str) for image_id in by_id)  # ids have to be sortable
    for image_id, header in headers.items():
        with findings.of(by_id[image_id]["file_name"]):
            entries = objects.pop(image_id, [])
            reader.read(
                str(image_id) if has_text_ids else image_id, by_id[image_id], header, entries
            )
    reader.check_box_format()
    findings.raise_errors()
    metadata = {"image_root": str(finder.root), **reader.metadata()}
    return COCOFile(*reader.packer.finish(list(by_key.values())), metadata, findings)


def _load(path: Path) -> list[list[Entry]]:
    try:
        text = decode(read_bytes(path, MAX_JSON_BYTES, "a COCO file"))
        data = json.loads(text.rstrip("\0\x1a"))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: the JSON is broken ({brief(error, 200)}). Fix it or export it again."
        ) from None
    if isinstance(data, dict) and {"shapes", "imagePath"} <= data.keys():
        raise InputError(f"{path} {LABELME}")
    if not isinstance(data, dict) or not data.get("images"):
        raise InputError(
            f'{path} has no "images". Export the set in the COCO format, which has lists of '
            '"images", "annotations" and "categories".'
        )
    lists = {key: data.get(key) or [] for key in ("images", "annotations", "categories")}
    for key, entries in lists.items():
        if not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
            raise InputError(f'{path}: "{key}" is not a list of objects. Export it again as COCO.')
    if any("segments_info" in entry for entry in lists["annotations"]):
        raise InputError(
            f"{path} has panoptic annotations. Register it with detectron2's "
            "register_coco_panoptic_separated in a file that you pass to --import."
        )
    return list(lists.values())


def _index(
    images: list[Entry], annotations: list[Entry], findings: Findings
) -> tuple[dict[Any, Entry], dict[Any, list[Entry]]]:
    """The images by their id, and each one's annotations."""
    by_id: dict[Any, Entry] = {}
    for number, image in enumerate(images, 1):
        with findings.of(f"image {number}"):
            if "coco_url" in image:  # LVIS names its images by that address alone
                folder_and_name = str(image["coco_url"]).split("/")[-2:]
                image.setdefault("file_name", "/".join(folder_and_name))
            if not isinstance(image.get("file_name"), str) or not image["file_name"].strip("\0 "):
                by_id[identifier(image, "id")] = image  # so its annotations get no error too
                raise InputError('it has no "file_name". Add it.')
            if by_id.setdefault(identifier(image, "id"), image) is not image:
                raise InputError(f"another image has its id, {brief(image['id'])}. Renumber one.")
    objects = defaultdict(list)
    for number, entry in enumerate(annotations, 1):
        try:
            image_id = identifier(entry, "image_id")
            if image_id not in by_id:
                raise InputError(f"no image has its image_id, {brief(image_id)}. Add that image.")
            objects[image_id].append(entry)
        except InputError as error:
            findings.error(f"annotation {number}: {error}")
    return by_id, objects


class _Reader:
    def __init__(
        self, categories: dict[Any, Entry], annotations: list[Entry], findings: Findings
    ) -> None:
        self._categories = categories
        self._findings = findings
        self._keypoints = self._keypoint_names(annotations)
        self._labels = {key: label for label, key in enumerate(categories)}
        self._is_lvis = False
        self.packer = Packer()
        self._files: set[str] = set()
        self.convention = Convention()
        # These counts tell boxes written as two corners from those with a width and a height.
        self._boxes = 0
        self._overflowing = 0
        self._valid_as_corners = 0

    def _keypoint_names(self, annotations: list[Entry]) -> list[str]:
        lists = {tuple(c["keypoints"]) for c in self._categories.values() if c["keypoints"]}
        first = next((e["keypoints"] for e in annotations if e.get("keypoints")), None)
        if len(lists) > 1:
            note = "categories with different keypoints, which one model cannot learn; none is read"
            self._findings.note(note, format_list(sorted(map(len, lists))))
            return []
        count = (len(first) + 2) // 3 if isinstance(first, list) else 0
        if lists and count:
            return list(lists.pop())
        return [str(number + 1) for number in range(count)]

    def open(self, image: Entry, path: Path) -> ImageHeader:
        header = read_header(path)
        written_size = [image.get("width") or 0, image.get("height") or 0]
        width, height = numbers(written_size, "width, height")
        self.convention.observe(header, (round(width), round(height)) if width and height else None)
        return header

    def read(self, image_id: Any, image: Entry, header: ImageHeader, entries: list[Entry]) -> None:
        note = partial(self._findings.note, where=os.path.basename(header.file_name))
        if header.file_name in self._files:
            note("images listed again under another id, kept")
        self._files.add(header.file_name)
        turn = self.convention.pending_rotation(header, note)
        width, height = header.shown
        is_simple = turn is None and not self._keypoints
        ordinary = [ordinary_object(e, width, height) if is_simple else None for e in entries]
        written = (obj["bbox"] if obj else written_box(e) for obj, e in zip(ordinary, entries))
        boxes = [box for box in written if box]
        check_in_pixels(boxes)
        self._tally(boxes, header.shown if turn is None else header.stored)
        objects = []
        labels: list[Any] = []
        for entry, obj in zip(entries, ordinary):
            key = identifier(entry, "category_id")
            if key not in self._labels:
                raise InputError(
                    f'no category has the id {brief(entry["category_id"])}. Add it to "categories".'
                )
            if obj is None:
                obj, truth = self._complete(entry, header, turn, note)
                labels.append((truth | {"category_id": self._categories[key]["id"]}, bool(obj)))
            else:
                labels.append(entry["area"])
            if obj is not None:
                obj["category_id"] = self._labels[key]
                objects.append(obj)
        record = {"file_name": header.file_name, "height": height, "width": width}
        lists = {key: self._category_ids(image[key]) for key in LVIS_KEYS if key in image}
        self._is_lvis |= bool(lists)
        self.packer.add(record | {"image_id": image_id, "annotations": objects}, lists, labels)

    def _complete(
        self, entry: Entry, header: ImageHeader, turn: int | None, note: Note
    ) -> tuple[Entry | None, Entry]:
        """The object of the record, if it is learned from, and the annotation for scoring."""
        truth, training = complete(entry, header.shown, turn, len(self._keypoints), note)
        if training is None:
            return None, truth
        if truth["iscrowd"]:
            note("crowd regions, which are neither learned nor scored")
        elif training["iscrowd"]:
            note('objects with "ignore", which are not learned, but which COCO scores')
        return as_object(training), truth

    def _category_ids(self, written: Any) -> list[int]:
        """The ids in the completed file of the categories that an LVIS image lists."""
        keys = [identifier({"id": value}, "id") for value in written or ()]
        return [self._categories[key]["id"] for key in keys if key in self._categories]

    def _tally(self, boxes: list[list[float]], size: tuple[int, int]) -> None:
        self._boxes += len(boxes)
        for x, y, third, fourth in boxes:
            self._overflowing += x + third > size[0] + 2 or y + fourth > size[1] + 2
            self._valid_as_corners += x <= third <= size[0] + 1 and y <= fourth <= size[1] + 1

    def check_box_format(self) -> None:
        """Refuse boxes written as two corners, which would otherwise be clipped and learned."""
        if self._valid_as_corners == self._boxes and self._overflowing > max(2, self._boxes / 10):
            self._findings.error(
                f"{self._overflowing} of {self._boxes} boxes leave their image, and all would fit "
                'as [x0, y0, x1, y1]. Write "bbox" as [x, y, width, height].'
            )

    def metadata(self) -> dict[str, Any]:
        categories = self._categories.values()
        result: dict[str, Any] = {
            "thing_classes": [category["name"] for category in categories],
            "thing_dataset_id_to_contiguous_id": {c["id"]: n for n, c in enumerate(categories)},
            "evaluator_type": "lvis" if self._is_lvis else "coco",
        }
        names = self._keypoints
        if names:
            result |= {"keypoint_names": names, "keypoint_flip_map": flip_pairs(names)}
        return result
