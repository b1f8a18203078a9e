"""Checking a run's data sets before the first step, once on each machine."""

import hashlib
import itertools
import os
import pickle
from collections import defaultdict
from collections.abc import Sequence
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
from ..core.errors import Check, InputError, format_list, problems_of
from .catalog import Datasets, format_of, install, spec_of
from .classes import has_moved_class
from .coco.run_lengths import check_run_lengths, written_size
from .image_set import image_paths, shared_images
from .images import read_header
from .label_images import check_label_images
from .needs import Needs, check_class_count, check_needs
from .spec import DatasetSpec, Records, objects_of, without_part
from .text import brief, fold
from .voc.other_formats import refuse_other_formats
from .voc.reader import AnnotationCache

logger = get_logger(__name__)

_SAMPLED_HEADERS = 200
_LABELS = ("category_id", "bbox", "segmentation", "keypoints", "iscrowd", "difficult")


class DataCheck:
    """The checks of a run's data sets.

    Attributes:
        digests: a hash of the "training labels", the "test images" and the "test labels".
    """

    def __init__(self, datasets: Datasets, needs: Needs, uses: Sequence[str]) -> None:
        self._datasets = datasets
        self._needs = needs
        self._trains = "train" in uses
        self._sets = [(name, use) for use in uses for name in datasets.names(use)]
        self._images: dict[str, dict[str, list[str]]] = {"train": {}, "test": {}}
        self._hashes: dict[str, Any] = defaultdict(hashlib.sha256)

    def forget(self) -> None:
        """Make the sets be read afresh, since their files may have changed since an earlier run."""
        for name, _ in self._sets:
            for spec in filter(None, (spec_of(name), spec_of(without_part(name)))):
                spec.contents.clear()

    @property
    def digests(self) -> dict[str, str]:
        return {key: self._hashes[key].hexdigest()[:16] for key in sorted(self._hashes)}

    def checks(self) -> list[Check]:
        """The checks, which must be run in this order."""
        each = [partial(self._check_set, *pair) for pair in self._sets]
        return [*each, self._check_same_classes, self._check_overlap]

    def only_hash(self) -> dict[str, str]:
        """Hash the sets that load, and check nothing. A trainer's own loader may not use them."""
        for name, use in self._sets:
            with suppress(Exception):
                if name not in DatasetCatalog:
                    self._datasets.register(name, use)
                self._load(name, use)
        return self.digests

    def share(self, machines: list[list[int]]) -> None:
        """Give all ranks what their machine's first rank has read. Every rank must call this."""
        if all(len(ranks) == 1 for ranks in machines):
            return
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
        """Read a set, and add its images and labels to the digests."""
        records = load_records(name)
        if records is None:
            return None
        paths = image_paths(records)
        self._images[use][name] = paths
        files = [(os.path.basename(path), _size_of(path)) for path in paths]
        what = "training" if use == "train" else use
        self._add(f"{what} images", files)
        for record in records:
            labels = [[obj.get(key) for key in _LABELS] for obj in objects_of([record])]
            size = _size_of(record.get("sem_seg_file_name", ""))
            # Saved runs hold these digests, so a missing file must stay False.
            self._add(f"{what} labels", (labels, False if size is None else size))
        return records

    def _add(self, key: str, value: object) -> None:
        pickler = pickle.Pickler(SimpleNamespace(write=self._hashes[key].update), 4)
        pickler.fast = True  # without its memo, equal values give equal bytes
        pickler.dump(value)

    def _check_set(self, name: str, use: str) -> None:
        self._datasets.register(name, use)
        first, _ = self._sets[0]
        checks: list[Check] = [partial(check_class_count, name, self._needs, "classes", first)]
        records = self._load(name, use)
        if records is not None:
            checks.append(partial(_check_images, name, self._images[use][name]))
            is_submission = not self._trains and not objects_of(records)
            checks.append(
                partial(check_boxes, name, records, use == "train", only_warn=is_submission)
            )
            checks.append(partial(check_label_images, self._needs, name, records, use == "train"))
            checks.append(partial(_check_masks, name, records))
            checks.append(partial(check_needs, self._needs, name, records, use == "train"))
        if use == "test":
            checks.append(partial(check_class_count, name, self._needs, "pixel_classes", first))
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
                of_first = format_list(map(brief, classes[named[0]]), 10)
                of_other = format_list(map(brief, classes[name]), 10)
                raise InputError(
                    f"{named[0]!r} has the classes {of_first}, and {name!r} has {of_other}. The "
                    "first training set must list every class, in one spelling. A set that is "
                    "not given by the path of its COCO file must also have them in that order."
                )

    def _check_overlap(self) -> None:
        train = self._images["train"]
        test = self._images["test"]
        if self._datasets.holdout and train and test and all(n == without_part(n) for n in train):
            logger.warning("DATASETS.HOLDOUT is ignored, because no set is in both TRAIN and TEST.")
        for name, paths in test.items():
            shared = note_overlap(name, paths, list(itertools.chain(*train.values())))
            for other, theirs in train.items():
                is_same = name != other and 0 < len(shared) == len(paths) == len(theirs)
                if is_same and len(shared_images(paths, theirs)) == len(shared):
                    raise InputError(
                        f"The training set {other!r} and the test set {name!r} are the same "
                        f"{len(shared)} images, so the score would mean nothing. Name one set in "
                        "both DATASETS.TRAIN and DATASETS.TEST, and set DATASETS.HOLDOUT to the "
                        "share to keep for testing, such as 0.2."
                    )


def note_overlap(name: str, paths: list[str], trained_on: list[str]) -> list[str]:
    """Find a test set's images that are trained on. Its results then say how many there are."""
    shared = shared_images(paths, trained_on) if trained_on else []
    vars(MetadataCatalog.get(name))["images_trained_on"] = len(shared)
    if shared:
        logger.warning(
            f"{len(shared)} of the {len(paths)} images of the test set {name!r} are also trained "
            f"on, so its score is too high: {format_list(map(os.path.basename, shared), 3)}. "
            "DATASETS.HOLDOUT divides a set that is named in both TRAIN and TEST."
        )
    return shared


def note_overlaps(datasets: Datasets) -> None:
    """As `note_overlap` for each test set, with those training sets that this machine has."""
    paths: dict[str, dict[str, list[str]]] = {"train": {}, "test": {}}
    for use, found in paths.items():
        for name in datasets.names(use):
            with suppress(InputError, OSError):
                found[name] = image_paths(load_records(datasets.register(name, use)) or [])
    for name, own in paths["test"].items():
        note_overlap(name, own, list(itertools.chain(*paths["train"].values())))


def _size_of(path: str) -> int | None:
    return os.path.getsize(path) if os.path.isfile(path) else None


def load_records(name: str) -> Records | None:
    """The set's dicts, or None if it is not a list of dicts, as a user's own set may not be."""
    metadata = MetadataCatalog.get(without_part(name))
    for path in (metadata.get("json_file"), metadata.get("image_root")):
        if path and "://" not in str(path) and not os.path.exists(path):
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


def _check_images(name: str, paths: list[str]) -> None:
    """Check the files of detectron2's loaders. Ours check their own, and users' may have none."""
    if not paths and format_of(name) != "function":
        raise InputError(f"The data set {name!r} has no images. Check its files.")
    if format_of(name) != "stock":
        return
    missing = [path for path in paths if "://" not in path and not os.path.exists(path)]
    if missing:
        raise InputError(
            f"The data set {name!r} lacks {len(missing)} of its images: "
            f"{format_list(missing)}. Add them, or check the set's image folder."
        )
    stride = len(paths) // _SAMPLED_HEADERS + 1
    for path in paths[::stride]:
        if "://" not in path and read_header(Path(path)).file_name != str(Path(path)):
            raise InputError(
                f"{path} is a TIFF with an EXIF rotation, which detectron2's loader applies twice. "
                "Name the COCO file by its path, or save the images upright."
            )


def check_boxes(name: str, records: Records, training: bool, *, only_warn: bool = False) -> None:
    is_stock_coco = format_of(name) == "stock" and all("annotations" in r for r in records)
    # A built-in test set may have no labels, since it is scored on a server.
    is_custom = training or not name.startswith(("coco_", "lvis_", "cityscapes_"))
    singles = [obj for obj in objects_of(records) if not obj.get("iscrowd")]
    has_boxes = any(any(obj.get("bbox", [1])) for obj in singles)
    needs_boxes = format_of(name) in ("voc", "coco") or (is_stock_coco and is_custom)
    if has_boxes or not needs_boxes:
        return
    advice = "Check that its annotations are in place, and export it again if they are not."
    spec = spec_of(name)
    if spec is not None and spec.format == "voc":
        refuse_other_formats(Path(spec.source).expanduser(), image_paths(records))
    if singles:
        advice = "All its boxes are [0, 0, 0, 0]. Name its COCO file by its path, to fill them in."
    elif objects_of(records):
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
        size = (record.get("height", 0), record.get("width", 0))
        for obj in objects_of([record]):
            mask = obj.get("segmentation")
            if not isinstance(mask, dict):
                continue
            try:
                height, width = size if all(size) else map(int, written_size(mask))
                check_run_lengths(mask, height, width)
            except InputError as error:
                raise InputError(f"{record.get('file_name')} of {name!r}: {error}") from None
