"""Reading and scoring drawn COCO files, which have COCO's numbers of classes and objects."""

import argparse
import io
import itertools
import json
import os
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json, register_coco_instances
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances
from PIL import Image

from d2_syncbn import build_evaluator
from d2_syncbn.data.catalog import ensure_registered

from .timing import compare

CLASSES = 80
OBJECTS = 7  # of an image
SIZE = (480, 640)


def _write_set(folder: Path, images: int) -> tuple[Path, np.ndarray, np.ndarray]:
    """The file, and each image's boxes and classes."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    boxes = rng.uniform((0, 0, 10, 10), (400, 250, 230, 220), (images, OBJECTS, 4)).round(2)
    labels = rng.integers(CLASSES, size=(images, OBJECTS))
    picture = io.BytesIO()
    Image.new("L", SIZE[::-1]).save(picture, "JPEG")
    entries = []
    objects: list[dict[str, Any]] = []
    for number in range(images):
        (folder / f"{number}.jpg").write_bytes(picture.getvalue())
        entries.append({"id": number, "file_name": f"{number}.jpg", "height": 480, "width": 640})
        for box, label in zip(boxes[number].tolist(), labels[number].tolist()):
            outline = (box[:2] + box[2:] * rng.random((24, 2))).round(2).ravel().tolist()
            obj = {"id": len(objects) + 1, "image_id": number, "category_id": label + 1}
            obj |= {"bbox": box, "area": box[2] * box[3], "iscrowd": 0, "segmentation": [outline]}
            objects.append(obj)
    categories = [{"id": n + 1, "name": f"class{n}"} for n in range(CLASSES)]
    content = {"info": {}, "images": entries, "annotations": objects, "categories": categories}
    (folder / "set.json").write_text(json.dumps(content))
    return folder / "set.json", boxes, labels


def _detections(boxes: np.ndarray, labels: np.ndarray) -> list[dict[str, Instances]]:
    """100 for each image: noisy copies of its objects, half of them with a drawn class."""
    rng = np.random.default_rng(1)
    outputs = []
    for own_boxes, own_labels in zip(boxes, labels):
        chosen = rng.integers(OBJECTS, size=100)
        noisy = np.abs(own_boxes[chosen] + rng.normal(0, 8, (100, 4)))
        noisy[:, 2:] += noisy[:, :2]
        classes = np.where(np.arange(100) % 2, own_labels[chosen], rng.integers(CLASSES, size=100))
        found = Instances(SIZE, pred_classes=torch.tensor(classes), scores=torch.rand(100))
        found.pred_boxes = Boxes(torch.tensor(noisy))
        outputs.append({"instances": found})
    return outputs


def _scoring(folder: Path) -> list[str]:
    file, boxes, labels = _write_set(folder, 5000)
    outputs = _detections(boxes, labels)
    register_coco_instances("scored", {}, str(file), str(folder))
    DatasetCatalog.get("scored")  # which fills in its classes

    def score(evaluator: Any) -> None:
        evaluator.reset()
        for number, output in enumerate(outputs):
            evaluator.process([{"image_id": number}], [output])
        assert evaluator.evaluate()["bbox"]["AP"] > 1

    ours = build_evaluator("scored", output_dir=str(folder / "ours"))
    stock = COCOEvaluator("scored", output_dir=str(folder / "stock"))
    work = "COCO scoring, 5,000 images and 500,000 detections"
    return compare(work, "`COCOEvaluator`", lambda: score(ours), lambda: score(stock), rounds=2)


def _reading(folder: Path) -> list[str]:
    file, _, _ = _write_set(folder, 20_000)
    numbers = itertools.count()

    def ours() -> None:
        name = str(file.with_name(f"{next(numbers)}.json"))  # so that no round finds it registered
        os.link(file, name)
        ensure_registered(name)
        assert DatasetCatalog.get(name)
        DatasetCatalog.remove(name)
        MetadataCatalog.remove(name)

    def stock() -> None:
        assert load_coco_json(str(file), str(folder))

    work = "reading a COCO file of 20,000 images"
    return compare(work, "`load_coco_json`", ours, stock, memory=True)


def rows(args: argparse.Namespace, folder: Path) -> list[list[str]]:
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        return [_reading(folder / "train"), _scoring(folder / "test")]
