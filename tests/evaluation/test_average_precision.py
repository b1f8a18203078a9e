"""VOC's AP is what a loop over the detections gives."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d2_syncbn.evaluation.average_precision import Boxes, average_precisions

# Few values, so that overlaps and scores are often tied.
CORNER = st.integers(0, 2)
SIDE = st.integers(2, 5)
BOX = st.builds(lambda x, y, w, h: (x, y, x + w, y + h), CORNER, CORNER, SIDE, SIDE)
IMAGE = st.integers(0, 1)


def iou(a, b):
    first, second = (
        {(x, y) for x in range(*box[::2]) for y in range(*box[1::2])} for box in (a, b)
    )
    return len(first & second) / len(first | second)


def brute_force(detections, objects, threshold, eleven_point):
    positives = sum(not difficult for _, _, difficult in objects)
    taken = set()
    curve = []  # the recall and the precision after each detection that counts
    for image, box, _ in sorted(detections, key=lambda detection: -detection[2]):
        overlaps = [iou(box, other) if where == image else 0 for where, other, _ in objects]
        best = overlaps.index(max(overlaps))
        if overlaps[best] > threshold:
            if objects[best][2]:
                continue
            taken.add(best)
        curve.append((len(taken) / positives, len(taken) / (len(curve) + 1)))
    levels = np.arange(11) * 0.1 if eleven_point else np.arange(1, positives + 1) / positives
    return 100 * np.mean([max((p for r, p in curve if r >= level), default=0) for level in levels])


def as_arrays(rows):
    images, boxes, values = map(np.array, zip(*rows))
    return Boxes(images, np.zeros(len(rows), int), boxes.astype(float)), values


@given(
    detections=st.lists(st.tuples(IMAGE, BOX, st.integers(0, 4)), min_size=1, max_size=25),
    first=st.tuples(IMAGE, BOX, st.just(False)),
    others=st.lists(st.tuples(IMAGE, BOX, st.booleans()), max_size=10),
    eleven_point=st.booleans(),
)
def test_property_ties_repeats_and_difficult_boxes(detections, first, others, eleven_point):
    objects = [first, *others]
    options = {"num_classes": 1, "thresholds": (0.5, 0.75), "eleven_point": eleven_point}
    [found] = average_precisions(*as_arrays(detections), *as_arrays(objects), **options)
    expected = [brute_force(detections, objects, t, eleven_point) for t in options["thresholds"]]
    assert found.tolist() == pytest.approx(expected)
