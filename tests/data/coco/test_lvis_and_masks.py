"""LVIS files, and models that predict masks without boxes."""

import uuid

import pytest
import torch
from coco_sets import change, clean, write
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.structures import Instances
from test_coco import perfect_score

from d2_syncbn import build_evaluator


@pytest.mark.parametrize("is_registered", [False, True])
def test_an_lvis_file_is_never_scored_as_coco(tmp_path, is_registered):
    """Image 1 has no label for its dog, and does not say that it has no dog."""
    whole = write(tmp_path, clean(), "whole.json")
    data = change(clean(), "images", neg_category_ids=lambda e: [])
    del data["annotations"][1]
    if not is_registered:
        data = change(data, "images", coco_url=lambda e: f"val/{e['file_name']}", file_name=None)
    name = write(tmp_path, data)
    if is_registered:
        file = name
        name = uuid.uuid4().hex
        register_coco_instances(name, {}, file, str(tmp_path))
    assert perfect_score(name, found_in=whole)["AP"] == pytest.approx(100)


def test_masks_without_boxes_are_scored(tmp_path):
    name = write(tmp_path, clean())
    evaluator = build_evaluator(name)
    evaluator.reset()
    *records, last = DatasetCatalog.get(name)
    for record in records:
        masks = torch.zeros(2, 48, 64, dtype=torch.bool)
        for mask, obj in zip(masks, record["annotations"]):
            x, y, width, height = map(int, obj["bbox"])
            mask[y : y + height, x : x + width] = True
        fields = {"pred_masks": masks, "scores": torch.ones(2), "pred_classes": torch.arange(2)}
        evaluator.process([record], [{"instances": Instances((48, 64), **fields)}])
    evaluator.process([last], [{"instances": Instances((48, 64), scores=torch.ones(0))}])
    results = evaluator.evaluate()
    # Two of three images are found, which reaches 67 of COCO's 101 recall levels.
    assert results["segm"]["AP"] == results["bbox"]["AP"] == pytest.approx(100 * 67 / 101)
