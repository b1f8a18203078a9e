"""The Pascal VOC average precision, on arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MAX_PAIRS = 1 << 16  # detection-box pairs compared at a time, which bounds the memory


class Boxes(NamedTuple):
    """Boxes of many images: (n,) image numbers, (n,) classes and (n, 4) XYXY coordinates."""

    images: np.ndarray
    classes: np.ndarray
    xyxy: np.ndarray


def average_precisions(
    detections: Boxes,
    scores: np.ndarray,
    truth: Boxes,
    difficult: np.ndarray,
    *,
    num_classes: int,
    thresholds: Sequence[float],
    eleven_point: bool,
) -> np.ndarray:
    """AP in percent, as (classes, thresholds). It is NaN for a class without ground truth.

    As in the devkit, a detection belongs to the box of its class that it overlaps most. Above the
    threshold it is ignored if that box is difficult, and correct if it is the box's first.
    Detections with equal scores rank in the order given.
    """
    overlap, match = _best_matches(detections, truth, num_classes)
    by_class = np.argsort(detections.classes, kind="stable")
    bounds = np.searchsorted(detections.classes[by_class], np.arange(num_classes + 1))
    positives = np.bincount(truth.classes[~difficult], minlength=num_classes)
    table = np.full((num_classes, len(thresholds)), np.nan)
    for label in np.flatnonzero(positives):
        ranked = by_class[bounds[label] : bounds[label + 1]]
        ranked = ranked[np.argsort(-scores[ranked], kind="stable")]
        positions = np.argsort(match[ranked], kind="stable")  # by box, and best first within a box
        overlaps = overlap[ranked[positions]]
        matches = match[ranked[positions]]
        for column, threshold in enumerate(thresholds):
            above = overlaps > threshold
            hits = positions[above]
            boxes = matches[above]
            is_ignored = difficult[boxes]
            is_first = np.diff(boxes, prepend=-1) != 0
            ignored = np.sort(hits[is_ignored])
            correct = np.sort(hits[is_first & ~is_ignored])
            # At each correct detection, these are the detections so far that were not ignored.
            counted = correct + 1 - np.searchsorted(ignored, correct)
            table[label, column] = 100 * _area(counted, positives[label], eleven_point)
    return table


def correct_detections(
    detections: Boxes, scores: np.ndarray, truth: Boxes, difficult: np.ndarray, num_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Which detections count at an IoU of 0.5, and which are correct, by the same rules."""
    overlap, match = _best_matches(detections, truth, num_classes)
    ranked = np.argsort(-scores, kind="stable")
    hits = ranked[overlap[ranked] > 0.5]
    _, first = np.unique(match[hits], return_index=True)
    is_counted = np.ones(len(scores), bool)
    is_counted[hits] = ~difficult[match[hits]]
    is_correct = np.zeros(len(scores), bool)
    is_correct[hits[first]] = True
    return is_counted, is_correct


def _area(counted: np.ndarray, positives: int, eleven_point: bool) -> float:
    """AP from how many detections had counted at each correct one; precision peaks only there."""
    found = np.arange(1, len(counted) + 1)
    precisions = found / counted
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]  # the best at this recall or more
    if not eleven_point:
        return envelope.sum() / positives
    # detectron2's recall levels, to the bit: 3 * 0.1 is a little over 0.3.
    reached = np.searchsorted(found / positives, np.arange(11) * 0.1)
    return np.append(envelope, 0.0)[reached].sum() / 11


def _best_matches(found: Boxes, truth: Boxes, num_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Each detection's highest IoU with a box of its image and class, and the first such box."""
    truth_keys = truth.images * num_classes + truth.classes
    order = np.argsort(truth_keys, kind="stable")
    truth_keys = truth_keys[order]
    keys = found.images * num_classes + found.classes
    first = np.searchsorted(truth_keys, keys)
    count = np.searchsorted(truth_keys, keys, side="right") - first
    overlap = np.full(len(keys), -1.0)
    match = np.zeros(len(keys), np.int64)
    for n in np.unique(count[count > 0]):  # detections with n candidates form a rectangle
        rows = np.flatnonzero(count == n)
        chunks = min(len(rows), len(rows) * n // _MAX_PAIRS + 1)
        for chunk in np.array_split(rows, chunks):
            candidates = order[first[chunk, None] + np.arange(n)]
            ious = _iou(found.xyxy[chunk, None], truth.xyxy[candidates])
            best = np.arange(len(chunk)), ious.argmax(axis=1)
            overlap[chunk] = ious[best]
            match[chunk] = candidates[best]
    return overlap, match


def _iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """On detectron2's coordinates this equals the devkit's IoU of inclusive pixel ranges."""
    a0, a1, a2, a3 = np.moveaxis(a, -1, 0)
    b0, b1, b2, b3 = np.moveaxis(b, -1, 0)
    width = (np.minimum(a2, b2) - np.maximum(a0, b0)).clip(min=0)
    height = (np.minimum(a3, b3) - np.maximum(a1, b1)).clip(min=0)
    shared = width * height
    return shared / ((a2 - a0) * (a3 - a1) + (b2 - b0) * (b3 - b1) - shared)
