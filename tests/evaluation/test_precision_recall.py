"""The threshold with the best F1, on a case that can be scored by hand."""

import json

import pytest
import torch
from detectors import register
from detectron2.data import DatasetCatalog
from detectron2.structures import Boxes, Instances
from test_coco_scores import score, write

from d2_syncbn import build_evaluator
from d2_syncbn.evaluation.inference import run_evaluation
from d2_syncbn.evaluation.precision_recall import save_curves


def test_coco_matches(tmp_path):
    """The detections are right, wrong, right, on a crowd, and wrong. One object is missed."""
    boxes = [[40 * n, 0, 30, 30] for n in range(4)]
    objects = [{"image_id": 0, "category_id": 1, "bbox": box} for box in boxes]
    objects[3]["iscrowd"] = 1
    found = {0.9: boxes[0], 0.8: [0, 90, 9, 9], 0.625: boxes[1], 0.5: boxes[3], 0.2: boxes[0]}
    detections = [objects[0] | {"bbox": box, "score": value} for value, box in found.items()]
    evaluator = build_evaluator(write(tmp_path, objects))
    score(evaluator, detections)
    best = save_curves(evaluator.matches(), str(tmp_path))
    assert best == {"threshold": 0.62, "f1": pytest.approx(100 * 2 / 3)}


def _right_and_then_wrong(inputs):
    objects = inputs[0]["annotations"]
    boxes = torch.tensor([obj["bbox"] for obj in objects] * 2)
    found = Instances((1, 1), pred_boxes=Boxes(boxes))
    found.pred_classes = torch.tensor([obj["category_id"] for obj in objects] * 2)
    found.scores = torch.tensor([0.75, 0.25]).repeat_interleave(len(objects))
    return [{"instances": found}]


def test_a_voc_evaluation_saves_its_threshold(shapes, tmp_path):
    name = register(shapes, "test")
    loader = [[record] for record in DatasetCatalog.get(name)]
    evaluator = build_evaluator(name, output_dir=str(tmp_path))
    run_evaluation(_right_and_then_wrong, loader, evaluator, [name])
    saved = json.loads((tmp_path / "precision_recall.json").read_text())
    assert saved == {"threshold": 0.75, "f1": 100}
