"""hotcoco gives pycocotools' precision, on seeded files with crowds, ties and empty parts."""

import copy

import numpy as np
import pytest
from detectron2.evaluation.rotated_coco_evaluation import RotatedCOCOeval
from pycocotools import mask as rle
from pycocotools.cocoeval import COCOeval

from d2_syncbn.evaluation.coco_scores import Scores, indexed

SIZE = 160
SIGMAS = [0.03, 0.1, 0.2]
AREAS = ["all", "small", "medium", "large"]


def shape(box, rng):
    x, y, wide, tall = box
    outline = [[x, y, x + wide, y + rng.random() * tall, x + wide / 2, y + tall]]
    points = [[x + wide * n / 3 + rng.normal(), y + tall / 2, 2] for n in range(3)]
    return {"bbox": box, "segmentation": outline, "keypoints": np.ravel(points).tolist()}


def encoded(entry):
    [mask] = rle.frPyObjects(entry["segmentation"], SIZE, SIZE)
    return entry | {"segmentation": mask | {"counts": mask["counts"].decode()}}


def drawn(seed):
    """Image 4 and class 4 have nothing, and image 3 and class 3 have only detections."""
    rng = np.random.default_rng(seed)
    objects = []
    detections = []
    for number in range(1, 41):
        box = [*rng.uniform(0, 90, 2).tolist(), *rng.choice([8.0, 32.0, 60.0, 110.0], 2).tolist()]
        where = {"image_id": int(rng.integers(3)), "category_id": int(rng.integers(1, 3))}
        obj = shape(box, rng) | where | {"id": number, "area": box[2] * box[3]}
        obj["keypoints"][2::3] = rng.integers(3, size=3).tolist()
        obj["num_keypoints"] = int(np.count_nonzero(obj["keypoints"][2::3]))
        objects.append(
            encoded(obj) | {"iscrowd": 1} if rng.random() < 0.15 else obj | {"iscrowd": 0}
        )
        for _ in range(rng.integers(8)):
            if rng.random() < 0.2:
                where = {"image_id": int(rng.integers(4)), "category_id": int(rng.integers(1, 4))}
            near = (box + rng.integers(0, 5, 4)).tolist()
            detections.append(
                encoded(shape(near, rng)) | where | {"score": rng.integers(9).item() / 8}
            )
    images = [{"id": n, "width": SIZE, "height": SIZE} for n in range(5)]
    categories = [{"id": n, "name": str(n)} for n in range(1, 5)]
    truth = {"info": {}, "images": images, "annotations": objects, "categories": categories}
    return truth, detections


def pycocotools_precision(truth, detections, task, limit):
    index = indexed(copy.deepcopy(truth))
    found = [{k: v for k, v in d.items() if (k, task) != ("bbox", "segm")} for d in detections]
    scorer = COCOeval(index, index.loadRes(found), task)
    if task == "keypoints":
        scorer.params.kpt_oks_sigmas = np.array(SIGMAS)
    else:
        scorer.params.maxDets = [1, 10, limit]
    scorer.evaluate()
    scorer.accumulate()
    return scorer.eval["precision"][..., -1]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("task", "limit"), [("bbox", 100), ("bbox", 12), ("segm", 300), ("keypoints", 100)]
)
def test_property_the_precision_is_pycocotools(seed, task, limit):
    truth, detections = drawn(seed)
    expected = pycocotools_precision(truth, detections, task, limit)
    assert 0 < expected[expected > -1].mean() < 1
    scores = Scores(truth, detections, task, limit=limit, sigmas=SIGMAS)
    np.testing.assert_allclose(scores._precision, expected, atol=1e-12)


def turned(entries, degrees):
    """The entries with only a rotated box each, about the centre of their upright one."""
    dropped = ("segmentation", "keypoints")
    result = []
    for entry in entries:
        x, y, wide, tall = entry["bbox"]
        box = [x + wide / 2, y + tall / 2, wide, tall, degrees(entry)]
        result.append({k: v for k, v in entry.items() if k not in dropped} | {"bbox": box})
    return result


@pytest.mark.parametrize("seed", range(5))
def test_property_rotated_boxes_score_as_in_detectron2(seed):
    truth, detections = drawn(seed)
    rng = np.random.default_rng(seed)

    def degrees(entry):
        return 50 * entry["image_id"] + 20 + rng.normal(0, 4)

    truth["annotations"] = [obj | {"iscrowd": 0} for obj in turned(truth["annotations"], degrees)]
    detections = turned(detections, degrees)
    index = indexed(copy.deepcopy(truth))
    reference = RotatedCOCOeval(index, index.loadRes(copy.deepcopy(detections)), "bbox")
    reference.evaluate()
    reference.accumulate()
    expected = reference.eval["precision"][..., -1]
    assert 0 < expected[expected > -1].mean() < 1
    scores = Scores(truth, detections, "bbox", limit=100)
    np.testing.assert_allclose(scores._precision, expected, atol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_property_boxes_at_no_angle_score_as_upright_ones_also_on_crowds(seed):
    truth, detections = drawn(seed)
    detections = [entry | {"bbox": [v + 0.013 for v in entry["bbox"]]} for entry in detections]
    expected = pycocotools_precision(truth, detections, "bbox", 100)
    scores = Scores(truth, turned(detections, lambda entry: 0.0), "bbox", limit=100)
    np.testing.assert_allclose(scores._precision, expected, atol=1e-12)
