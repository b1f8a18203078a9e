"""Scoring detections by the rules of COCO or LVIS, with hotcoco."""

import math
from collections.abc import Sequence
from typing import Any

import hotcoco
import numpy as np
from detectron2.structures import BoxMode
from pycocotools.coco import COCO

from ..core.errors import InputError
from .precision_recall import Matches

Entry = dict[str, Any]


def indexed(truth: Entry) -> COCO:
    """pycocotools' index, which detectron2's recall of proposals needs."""
    index = COCO()
    index.dataset = truth
    index.createIndex()
    return index


class Scores:
    """The result of one task, such as "bbox".

    Args:
        truth: a COCO file's content, with only the images that are tested.
        limit: the most detections of an image and a class that count. LVIS has its own rule.
        sigmas: the keypoints' tolerances, if they are not those of COCO's people.
    """

    def __init__(
        self,
        truth: Entry,
        detections: list[Entry],
        task: str,
        *,
        limit: int,
        sigmas: Sequence[float] = (),
        is_lvis: bool = False,
    ) -> None:
        self._truth = truth
        self._detections = detections
        self._scorer = _hotcoco_scorer(truth, detections, task, is_lvis)
        parameters = self._scorer.params
        if task == "keypoints":
            parameters.kpt_oks_sigmas = list(sigmas or parameters.kpt_oks_sigmas)
            _check_keypoint_counts(truth, detections, len(parameters.kpt_oks_sigmas))
        elif not is_lvis:
            parameters.maxDets = [1, 10, limit]
        self._scorer.params = parameters
        self._scorer.evaluate()
        self._scorer.accumulate()
        self._category_ids = list(self._scorer.params.catIds)
        self._areas = list(self._scorer.params.areaRngLbl)
        # The axes are IoU, recall, class and area range. -1 stands for no ground truth.
        self._precision = np.asarray(self._scorer.eval["precision"])[..., -1]

    def average_precision(
        self, *, iou: int | None = None, area: str = "all", categories: Sequence[int] | None = None
    ) -> float:
        """In percent, or NaN without ground truth. ``iou`` is a threshold in percent."""
        values = self._precision[..., self._areas.index(area)]
        if iou is not None:
            values = values[(iou - 50) // 5]
        if categories is not None:
            values = values[..., np.searchsorted(self._category_ids, categories)]
        known = values[values > -1]
        return float(100 * known.mean()) if known.size else np.nan

    def summary(self) -> list[str]:
        """COCO's own table, which has the recalls too."""
        return self._scorer.summary_lines()

    def matches(self, category_ids: Sequence[int], names: Sequence[str]) -> Matches:
        """Those at an IoU of 0.5. A detection on a crowd counts neither way."""
        found = self._scorer.image_diagnostics(0.5, 0.0)
        label_of = {category: label for label, category in enumerate(category_ids)}
        objects = [obj for obj in self._truth["annotations"] if obj["id"] in found["gt_status"]]
        labels = [label_of[obj["category_id"]] for obj in objects]
        positives = np.bincount(np.array(labels, np.int64), minlength=len(names))
        ids = list(found["dt_status"])
        detections = [self._detections[number - 1] for number in ids]  # their ids count from 1
        return Matches(
            names,
            positives,
            np.array([label_of[entry["category_id"]] for entry in detections], np.int64),
            np.array([entry["score"] for entry in detections], np.float64),
            np.array([status == "tp" for status in found["dt_status"].values()], bool),
        )


def _hotcoco_scorer(truth: Entry, detections: list[Entry], task: str, is_lvis: bool) -> Any:
    ids = sorted(image["id"] for image in truth["images"])
    if not all(type(image_id) is int and image_id >= 0 for image_id in ids):
        number_of = {image_id: number for number, image_id in enumerate(ids)}  # it takes no text
        images = _renumbered(truth["images"], "id", number_of)
        objects = _renumbered(truth["annotations"], "image_id", number_of)
        truth = truth | {"images": images, "annotations": objects}
        detections = _renumbered(detections, "image_id", number_of)
    if task == "segm":  # as in detectron2, so that a detection's size is that of its mask
        detections = [{k: v for k, v in entry.items() if k != "bbox"} for entry in detections]
    entries = (*detections[:1], *truth["annotations"])
    if task == "bbox" and any(len(entry["bbox"]) == 5 for entry in entries):
        task = "obb"
        truth = truth | {"annotations": list(map(_with_oriented_box, truth["annotations"]))}
        detections = list(map(_with_oriented_box, detections))
    expected = hotcoco.COCO(truth)
    return hotcoco.COCOeval(expected, expected.load_res(detections), task, lvis_style=is_lvis)


def _with_oriented_box(entry: Entry) -> Entry:
    """detectron2's angles are in degrees and anticlockwise, and hotcoco's radians go clockwise."""
    box = entry["bbox"]
    if len(box) == 4:
        box = BoxMode.convert(box, BoxMode.XYWH_ABS, BoxMode.XYWHA_ABS)
    x, y, width, height, degrees = box
    unrotated = [x - width / 2, y - height / 2, width, height]
    return entry | {"bbox": unrotated, "obb": [x, y, width, height, -math.radians(degrees)]}


def _renumbered(entries: list[Entry], key: str, number_of: dict[Any, int]) -> list[Entry]:
    return [entry | {key: number_of[entry[key]]} for entry in entries]


def _check_keypoint_counts(truth: Entry, detections: list[Entry], sigmas: int) -> None:
    entries = (*detections[:1], *truth["annotations"][:1])
    counts = [len(entry.get("keypoints", ())) // 3 for entry in entries]
    if set(counts) != {sigmas}:
        raise InputError(
            f"The model gives {counts[0]} keypoints, the data set has {counts[-1]}, and there are "
            f"{sigmas} sigmas. Set NUM_KEYPOINTS and TEST.KEYPOINT_OKS_SIGMAS for the data set."
        )
