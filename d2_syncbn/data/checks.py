"""Checking a run's data sets before the first step, once on each machine."""

import filecmp
import hashlib
import os
import pickle
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog

from ..compat import get_logger
from ..core.comm.collectives import broadcast_object, get_rank
from ..core.comm.groups import own_group
from ..core.errors import Check, InputError, problems_of, some
from .catalog import Datasets, format_of, install, spec_of
from .coco.objects import check_run_lengths
from .images import plain_path, read_header
from .needs import Needs, check_class_count, check_needs
from .spec import DatasetSpec, Records, objects_of, without_part
from .text import brief, fold
from .voc.reader import AnnotationCache

logger = get_logger(__name__)

_SAMPLED_HEADERS = 200
_LABELS = ("category_id", "bbox", "segmentation", "keypoints", "iscrowd", "difficult")
_COPIES_COMPARED = 8  # the frames of many videos can share a name and a size


class ImageSet:
    """A set's image files. A link to one, or a copy with the same name, is the same image."""

    def __init__(self, records: Records) -> None:
        self.paths = list({plain_path(r["file_name"]): None for r in records if "file_name" in r})
        self.missing: list[str] = []
        self._identities: dict[str, object] = {}
        self.sizes: dict[str, int] = {}
        for path in self.paths:
            try:
                status = os.stat(path)
            except (OSError, ValueError):
                if "://" in path:
                    self._identities[path] = path
                else:
                    self.missing.append(path)
            else:
                has_number = status.st_ino != 0  # some network file systems give none
                self._identities[path] = (status.st_dev, status.st_ino) if has_number else path
                self.sizes[path] = status.st_size

    def shared_with(self, others: Iterable["ImageSet"]) -> list[str]:
        """The images of this set that are also in one of the others."""
        identities: set[object] = set()
        namesakes = defaultdict(list)
        for other in others:
            identities.update(other._identities.values())
            for path, size in other.sizes.items():
                namesakes[os.path.basename(path), size].append(path)

        def has_copy(path: str) -> bool:
            candidates = namesakes.get((os.path.basename(path), self.sizes.get(path, -1)), [])
            return any(filecmp.cmp(path, c, shallow=False) for c in candidates[:_COPIES_COMPARED])

        return [
            p for p, identity in self._identities.items() if identity in identities or has_copy(p)
        ]


class DataCheck:
    """The checks of a run's data sets, which read each set afresh.

    Attributes:
        digests: a hash of the "training labels", the "test images" and the "test labels".
    """

    def __init__(self, datasets: Datasets, needs: Needs, uses: Sequence[str]) -> None:
        self._datasets = datasets
        self._needs = needs
        self._sets = [(name, use) for use in uses for name in datasets.names(use)]
        self._images: dict[str, dict[str, ImageSet]] = {"train": {}, "test": {}}
        self._hashes: dict[str, Any] = defaultdict(hashlib.sha256)
        for name, _ in self._sets:
            for spec in filter(None, map(spec_of, (name, without_part(name)))):
                spec.contents.clear()  # the files may have changed since an earlier run

    @property
    def digests(self) -> dict[str, str]:
        return {key: self._hashes[key].hexdigest()[:16] for key in sorted(self._hashes)}

    def checks(self) -> list[Check]:
        """To be run in their order."""
        each = [partial(self._check_set, *pair) for pair in self._sets]
        return [*each, self._check_same_classes, self._check_overlap]

    def only_hash(self) -> None:
        """Hash the sets that load, and check nothing. A trainer's own loader may not use them."""
        for name, use in self._sets:
            with suppress(Exception):
                if name not in DatasetCatalog:
                    self._datasets.register(name, use)
                self._load(name, use)

    def share(self, machines: list[list[int]]) -> None:
        """Give all ranks what their machine's first rank has read. Every rank must call this."""
        if max(map(len, machines)) > 1:
            wholes = [spec_of(without_part(name)) for name, _ in self._sets]
            read = [spec for spec in wholes if spec and spec.contents and not callable(spec.source)]
            small = [replace(spec, xml_files=AnnotationCache()) for spec in read]
            specs: list[DatasetSpec] = broadcast_object(small, 0, own_group(machines, "gloo"))
            if any(ranks[0] == get_rank() for ranks in machines):
                return  # this rank is the one that has read them
            for spec in specs:
                old = spec_of(spec.name)
                if old is not None and old == spec:
                    old.contents.update(spec.contents)
                install(spec)

    def _load(self, name: str, use: str) -> Records | None:
        records = load_records(name)
        if records is not None:
            images = self._images[use][name] = ImageSet(records)
            files = [(os.path.basename(path), images.sizes.get(path)) for path in images.paths]
            what = "training" if use == "train" else use
            self._add(f"{what} images", files)
            for record in records:
                labels = [[obj.get(key) for key in _LABELS] for obj in objects_of([record])]
                path = record.get("sem_seg_file_name", "")
                self._add(
                    f"{what} labels", (labels, os.path.isfile(path) and os.path.getsize(path))
                )
        return records

    def _add(self, key: str, value: object) -> None:
        pickler = pickle.Pickler(SimpleNamespace(write=self._hashes[key].update), 4)
        pickler.fast = True  # without its memo, equal values give equal bytes
        pickler.dump(value)

    def _check_set(self, name: str, use: str) -> None:
        self._datasets.register(name, use)
        checks: list[Check] = [partial(check_class_count, name, self._needs, "classes")]
        records = self._load(name, use)
        if records is not None:
            checks.append(partial(_check_images, name, self._images[use][name]))
            checks.append(partial(check_boxes, name, records, use == "train"))
            checks.append(partial(_check_masks, name, records))
            checks.append(partial(check_needs, self._needs, name, records, use == "train"))
        if use == "test":
            checks.append(partial(check_class_count, name, self._needs, "pixel_classes"))
        problems = problems_of(checks)
        if problems:
            raise InputError("\n".join(problems))

    def _check_same_classes(self) -> None:
        """A class id must mean the same in every set of a run."""
        train = self._images["train"]
        names = [*self._images["train"], *self._images["test"]]
        classes = {name: MetadataCatalog.get(name).get("thing_classes") for name in names}
        named = [name for name in names if classes[name]]
        if not train:
            return
        for name in named[1:]:
            first = classes[named[0]]
            other = classes[name]
            if name not in train:  # a test set may spell them otherwise
                first = [fold(str(n)) for n in first]
                other = [fold(str(n)) for n in other]
            has_file = "coco" in (format_of(named[0]), format_of(name))
            if first != other and (has_file or name in train or has_moved_class(first, other)):
                first, other = (some(map(brief, classes[n]), 10) for n in (named[0], name))
                raise InputError(
                    f"{named[0]!r} has the classes {first}, and {name!r} has {other}. Give both "
                    "the same classes in the same order."
                )

    def _check_overlap(self) -> None:
        train = self._images["train"]
        test = self._images["test"]
        if self._datasets.holdout and train and test and all(n == without_part(n) for n in train):
            logger.warning("DATASETS.HOLDOUT is ignored, because no set is in both TRAIN and TEST.")
        for name, images in test.items():
            shared = images.shared_with(train.values())
            if not shared:
                continue
            for other, theirs in train.items():
                is_same = name != other and len(shared) == len(images.paths) == len(theirs.paths)
                if is_same and len(images.shared_with([theirs])) == len(shared):
                    raise InputError(
                        f"The training set {other!r} and the test set {name!r} are the same "
                        f"{len(shared)} images, so the score would mean nothing. Name one set in "
                        "both DATASETS.TRAIN and DATASETS.TEST, and set DATASETS.HOLDOUT to the "
                        "share to keep for testing, such as 0.2."
                    )
            examples = some(map(os.path.basename, shared), 3)
            logger.warning(
                f"{len(shared)} of the {len(images.paths)} images of the test set {name!r} are "
                f"also trained on, so its score is too high: {examples}. "
                "DATASETS.HOLDOUT divides a set that is named in both TRAIN and TEST."
            )


def has_moved_class(old: Sequence[str], new: Sequence[str]) -> bool:
    """Whether a class that is in both lists has another id in ``new``."""
    return any(name in old and name not in old[n : n + 1] for n, name in enumerate(new))


def load_records(name: str) -> Records | None:
    """The set's dicts, or None if it is not a list of dicts, as a user's own set may not be."""
    metadata = MetadataCatalog.get(without_part(name))
    for path in filter(None, map(metadata.get, ("json_file", "image_root"))):
        if "://" not in str(path) and not os.path.exists(path):
            raise InputError(
                f"The data set {metadata.name!r} needs {path}, which does not exist. Put it there, "
                "or for a built-in name set DETECTRON2_DATASETS."
            )
    try:
        records = DatasetCatalog.get(name)
    except (AssertionError, OSError, KeyError, ValueError) as error:
        if isinstance(error, InputError) or format_of(name) != "stock":
            raise
        raise InputError(
            f"detectron2 cannot load the data set {name!r} ({type(error).__name__}: "
            f"{brief(error, 300)}). Check its files, or for a built-in name DETECTRON2_DATASETS."
        ) from None
    is_plain = isinstance(records, list) and all(isinstance(record, dict) for record in records)
    return records if is_plain else None


def _check_images(name: str, images: ImageSet) -> None:
    """Check the files of detectron2's loaders. Ours check their own, and users' may have none."""
    if not images.paths and format_of(name) != "function":
        raise InputError(f"The data set {name!r} has no images. Check its files.")
    if format_of(name) != "stock":
        return
    if images.missing:
        raise InputError(
            f"The data set {name!r} lacks {len(images.missing)} of its images: "
            f"{some(images.missing)}. Add them, or check the set's image folder."
        )
    for path in images.paths[:: len(images.paths) // _SAMPLED_HEADERS + 1]:
        if "://" not in path and read_header(Path(path)).file_name != str(Path(path)):
            raise InputError(
                f"{path} is a TIFF with an EXIF rotation, which detectron2's loader applies twice. "
                "Name the COCO file by its path, or save the images upright."
            )


def check_boxes(name: str, records: Records, training: bool, *, only_warn: bool = False) -> None:
    is_stock_coco = format_of(name) == "stock" and all("annotations" in r for r in records)
    # A built-in test set may have no labels, since it is scored on a server.
    is_custom = training or not name.startswith(("coco_", "lvis_", "cityscapes_"))
    has_boxes = not all(obj.get("iscrowd") for obj in objects_of(records))
    if has_boxes or not (format_of(name) in ("voc", "coco") or (is_stock_coco and is_custom)):
        return
    advice = "Check that its annotations are in place, and export it again if they are not."
    if objects_of(records):
        advice = 'All its annotations have "iscrowd": 1. Set that to 0 for single objects.'
    use = "learn from" if training else "score against"
    text = f"The data set {name!r} has no boxes, so there is nothing to {use}. {advice}"
    if not only_warn and (training or format_of(name) != "voc"):
        raise InputError(text)
    logger.warning(text)  # as for VOC2012's test set, the submission files are still of use


def _check_masks(name: str, records: Records) -> None:
    """Check run-length masks, except those of our COCO reader, which has checked them."""
    if format_of(name) == "coco":
        return
    for record in records:
        for obj in objects_of([record]):
            mask = obj.get("segmentation")
            if isinstance(mask, dict):
                try:
                    size = record.get("height"), record.get("width")
                    check_run_lengths(mask, *(size if all(size) else mask.get("size", (0, 0))))
                except InputError as error:
                    raise InputError(f"{record.get('file_name')} of {name!r}: {error}") from None
