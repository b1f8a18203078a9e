"""Checking a run's data sets before the first step, for both kinds of config."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..compat import get_logger
from ..core.errors import Check, InputError, problems_of, some
from .catalog import Prepared
from .holdout import source_of
from .images import plain_path, read_header
from .spec import COCOEntry, Entry, Records, StockEntry, VOCEntry
from .text import brief, fold

logger = get_logger(__name__)

_SAMPLED_HEADERS = 200
_COCO_KEYPOINTS = 17


_COPIES_COMPARED = 8  # the frames of many videos can share a name and a size


class ImageSet:
    """A set's image files. A link to one, or a copy with the same name, is the same image."""

    def __init__(self, records: Records) -> None:
        self.paths = list({plain_path(r["file_name"]): None for r in records if "file_name" in r})
        self.missing: list[str] = []
        self._identities: dict[str, object] = {}
        self._sizes: dict[str, int] = {}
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
                self._sizes[path] = status.st_size

    def shared_with(self, others: Iterable["ImageSet"]) -> list[str]:
        """The images of this set that are also in one of the others."""
        identities: set[object] = set()
        namesakes = defaultdict(list)
        for other in others:
            identities.update(other._identities.values())
            for path, size in other._sizes.items():
                namesakes[os.path.basename(path), size].append(path)

        def has_copy(path: str) -> bool:
            candidates = namesakes.get((os.path.basename(path), self._sizes.get(path, -1)), [])
            return any(filecmp.cmp(path, c, shallow=False) for c in candidates[:_COPIES_COMPARED])

        return [
            p for p, identity in self._identities.items() if identity in identities or has_copy(p)
        ]


def dataset_checks(
    train: Sequence[str],
    test: Sequence[str],
    *,
    prepare: Callable[[str], object],
    class_count: tuple[str, int] | None,
) -> list[Check]:
    """The checks for a run's training and test sets, to be run in their order.

    Args:
        prepare: registers a name, or raises an `InputError` that says why it cannot. If it returns
            what `prepare_dataset` does, the held-out part and the model's needs are checked too.
        class_count: the config key that sets the model's number of classes, and its value.
    """
    images: dict[bool, dict[str, ImageSet]] = {True: {}, False: {}}  # by whether it is for training

    def check(name: str) -> None:
        result = prepare(name)
        prepared = result if isinstance(result, Prepared) else None
        checks: list[Check] = []
        for training, names in ((True, train), (False, test)):
            part = name if prepared is None else prepared.train if training else prepared.test
            if name in names and (records := load_records(part)) is not None:
                images[training][part] = found = ImageSet(records)
                checks.append(partial(_check_images, part, found))
                checks.append(partial(_check_boxes, part, records, training))
                if prepared is not None:
                    checks.append(partial(_check_needs, prepared.cfg, part, records, training))
                if prepared is not None and not training:
                    checks.append(partial(_check_pixel_classes, prepared.cfg, part))
        if class_count is not None:
            checks.append(partial(_check_class_count, name, *class_count))
        if prepared is not None and train and test and name == train[0]:
            _warn_if_holdout_is_unused(prepared.cfg)
        if problems := problems_of(checks):
            raise InputError("\n".join(problems))

    return [
        *(partial(check, name) for name in dict.fromkeys([*train, *test])),
        lambda: _check_same_classes([*images[True], *images[False]], len(images[True])),
        partial(_check_overlap, images[True], images[False]),
    ]


def _entry(name: str) -> object:
    return DatasetCatalog.data.get(source_of(name))


def load_records(name: str) -> Records | None:
    """The set's dicts, or None if it is not a list of dicts, as a user's own set may not be."""
    _check_paths(source_of(name))
    if name not in DatasetCatalog:
        return None
    try:
        records = DatasetCatalog.get(name)
    except InputError:
        raise
    except (AssertionError, OSError, KeyError, ValueError) as error:
        if not isinstance(_entry(name), StockEntry):
            raise
        raise InputError(
            f"detectron2 cannot load the data set {name!r} ({type(error).__name__}: "
            f"{brief(error, 300)}). Check its files, or for a built-in name DETECTRON2_DATASETS."
        ) from None
    is_plain = isinstance(records, list) and all(isinstance(record, dict) for record in records)
    return records if is_plain else None


def _check_paths(name: str) -> None:
    metadata = MetadataCatalog.get(name)
    for key in ("json_file", "image_root"):
        path = metadata.get(key)
        if path and "://" not in str(path) and not os.path.exists(path):
            raise InputError(
                f"The data set {name!r} needs {path}, which does not exist. Put it there, or for "
                "a built-in name set DETECTRON2_DATASETS."
            )


def _check_images(name: str, images: ImageSet) -> None:
    """For detectron2's loaders. Ours check each image, and a user's may name more than files."""
    if not images.paths and isinstance(_entry(name), Entry):
        raise InputError(f"The data set {name!r} has no images. Check its files.")
    if not isinstance(_entry(name), StockEntry):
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


def _check_boxes(name: str, records: Records, training: bool) -> None:
    # A built-in test set may have no labels, since it is scored on a server.
    is_stock_coco = isinstance(_entry(name), StockEntry) and all(
        "annotations" in r for r in records
    )
    is_custom = training or not source_of(name).startswith(("coco_", "lvis_", "cityscapes_"))
    if not (isinstance(_entry(name), VOCEntry | COCOEntry) or (is_stock_coco and is_custom)):
        return
    if all(obj.get("iscrowd") for record in records for obj in record["annotations"]):
        use = "learn from" if training else "score against"
        only_crowds = any(record["annotations"] for record in records)
        advice = (
            'All its annotations have "iscrowd": 1. Set that to 0 for single objects.'
            if only_crowds
            else "Check that its annotation files are in place; `d2-syncbn check-data` shows what "
            "was found."
        )
        text = f"The data set {name!r} has no boxes, so there is nothing to {use}. {advice}"
        if training or not isinstance(_entry(name), VOCEntry):
            raise InputError(text)
        logger.warning(text)  # as for VOC2012's test set, the submission files are still of use


def _check_needs(cfg: CfgNode, name: str, records: Records, training: bool) -> None:
    """Refuse a set that lacks the masks or keypoints that the model learns or predicts."""
    is_coco = isinstance(_entry(name), COCOEntry)
    if not (is_coco or (training and isinstance(_entry(name), VOCEntry))):
        return
    model, objects = cfg.MODEL, [obj for record in records for obj in record["annotations"]]
    if training:
        objects = [obj for obj in objects if not obj.get("iscrowd")]
    for key, field in (("MASK_ON", "segmentation"), ("KEYPOINT_ON", "keypoints")):
        if model[key] and (lacking := sum(field not in obj for obj in objects)):
            raise InputError(
                f"MODEL.{key} is True, and {lacking} of {len(objects)} objects of {name!r} have "
                f'no "{field}". Add it, or set MODEL.{key} to False.'
            )
    has_run_lengths = any(isinstance(obj.get("segmentation"), dict) for obj in objects)
    if training and model.MASK_ON and has_run_lengths and cfg.INPUT.MASK_FORMAT != "bitmask":
        raise InputError(f"{name!r} has run-length masks. Set INPUT.MASK_FORMAT to bitmask.")
    if model.KEYPOINT_ON and objects:
        count = len(objects[0]["keypoints"]) // 3
        if count != model.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS:
            raise InputError(
                f"{name!r} has {count} keypoints. Set MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS "
                f"to {count}."
            )
        if not training and (len(cfg.TEST.KEYPOINT_OKS_SIGMAS) or _COCO_KEYPOINTS) != count:
            raise InputError(
                f"{name!r} has {count} keypoints. Give TEST.KEYPOINT_OKS_SIGMAS one tolerance for "
                "each, such as 0.05."
            )


def _check_pixel_classes(cfg: CfgNode, name: str) -> None:
    if cfg.MODEL.META_ARCHITECTURE in ("SemanticSegmentor", "PanopticFPN"):
        count = cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES
        _check_class_count(name, "MODEL.SEM_SEG_HEAD.NUM_CLASSES", count, "stuff_classes")


def _check_class_count(name: str, key: str, count: int, field: str = "thing_classes") -> None:
    classes = MetadataCatalog.get(name).get(field)
    if classes and len(classes) != count:
        raise InputError(
            f"{key} is {count}, and the data set {name!r} has {len(classes)} classes. Set it to "
            f"{len(classes)}."
        )


def _check_same_classes(names: list[str], training_count: int) -> None:
    """A class id must mean the same in every set of a run."""
    classes = {name: MetadataCatalog.get(name).get("thing_classes") for name in names}
    named = [name for name in names if classes[name]]
    for number, name in enumerate(named[1:] if training_count else (), 1):
        first, other = classes[named[0]], classes[name]
        if number >= training_count:  # a test set may spell them otherwise
            first, other = [fold(str(n)) for n in first], [fold(str(n)) for n in other]
        has_file = any(isinstance(_entry(n), COCOEntry) for n in (named[0], name))
        if first != other and (has_file or number < training_count or set(first) == set(other)):
            first, other = (some(map(brief, classes[n]), 10) for n in (named[0], name))
            raise InputError(
                f"{named[0]!r} has the classes {first}, and {name!r} has {other}. Give both the "
                "same classes in the same order."
            )


def _warn_if_holdout_is_unused(cfg: CfgNode) -> None:
    names = cfg.DATASETS
    is_applied = any(name in names.TEST or source_of(name) != name for name in names.TRAIN)
    if names.HOLDOUT and not is_applied:
        logger.warning("DATASETS.HOLDOUT is ignored, because no set is in both TRAIN and TEST.")


def _check_overlap(train: dict[str, ImageSet], test: dict[str, ImageSet]) -> None:
    for name, images in test.items():
        if not (shared := images.shared_with(train.values())):
            continue
        for other, theirs in train.items():
            is_same = name != other and len(shared) == len(images.paths) == len(theirs.paths)
            if is_same and len(images.shared_with([theirs])) == len(shared):
                raise InputError(
                    f"The training set {other!r} and the test set {name!r} are the same "
                    f"{len(shared)} images, so the score would mean nothing. Name one set in both "
                    "DATASETS.TRAIN and DATASETS.TEST, and set DATASETS.HOLDOUT to the share to "
                    "keep for testing, such as 0.2."
                )
        logger.warning(
            f"{len(shared)} of the {len(images.paths)} images of the test set {name!r} are also "
            f"trained on, so its score is too high: {some(map(os.path.basename, shared), 3)}. "
            "DATASETS.HOLDOUT divides a set that is named in both TRAIN and TEST."
        )
