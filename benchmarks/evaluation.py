"""Reading and evaluating a set of the size of VOC07 test, and one ten times as large."""

import argparse
import gc
import io
import json
import logging
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import PascalVOCDetectionEvaluator
from detectron2.structures import Boxes, Instances
from PIL import Image

from d2_syncbn import build_evaluator, register_voc

from .common import show

IMAGES = 4952
DETECTIONS = 100_000
CLASSES = [f"class{n}" for n in range(20)]
_OBJECT = (
    "<object><name>{}</name><pose>Left</pose><truncated>0</truncated><difficult>{:d}</difficult>"
    "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
)


def _make_set(root: Path, scale: int) -> tuple[list[Any], list[Any]]:
    """Three boxes an image, in both formats, and detections that are noisy copies of them."""
    rng = np.random.default_rng(0)
    image = io.BytesIO()
    Image.new("L", (500, 500)).save(image, "JPEG")
    for folder in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    ids = [f"{n:06d}" for n in range(IMAGES * scale)]
    (root / "ImageSets/Main/test.txt").write_text("\n".join(ids))
    outputs = []
    coco = {"categories": [{"id": n, "name": c} for n, c in enumerate(CLASSES)]}
    coco |= {"images": [{"id": i, "file_name": f"{i}.jpg"} for i in ids], "annotations": []}
    for image_id, part in zip(ids, np.array_split(np.arange(DETECTIONS * scale), len(ids))):
        corner = rng.integers(1, 300, (3, 2))
        labels = rng.integers(20, size=3)
        boxes = np.hstack([corner, corner + rng.integers(40, 200, (3, 2))])
        xml = (_OBJECT.format(CLASSES[c], rng.random() < 0.1, *b) for c, b in zip(labels, boxes))
        (root / f"Annotations/{image_id}.xml").write_text(
            f"<annotation>{''.join(xml)}</annotation>"
        )
        (root / f"JPEGImages/{image_id}.jpg").write_bytes(image.getvalue())
        for label, (x0, y0, x1, y1) in zip(labels.tolist(), boxes.tolist()):
            entry = {"image_id": image_id, "category_id": label, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            coco["annotations"].append(entry)
        chosen = rng.integers(3, size=len(part))
        found = Instances((500, 500), pred_classes=torch.tensor(labels[chosen]))
        found.pred_boxes = Boxes(torch.tensor(boxes[chosen] + rng.normal(0, 8, (len(part), 4))))
        found.scores = torch.rand(len(part))
        outputs.append({"instances": found})
    (root / "JPEGImages/coco.json").write_text(json.dumps(coco))
    return [{"image_id": image_id} for image_id in ids], outputs


def _seconds(root: Path, kind: str, inputs: list[Any], outputs: list[Any]) -> tuple[float, float]:
    """The CPU time to read the set from its files, and then to score the detections."""
    gc.collect()
    start = time.process_time()
    name = str(root / "JPEGImages/coco.json") if kind == "ours, COCO" else uuid.uuid4().hex
    if kind != "ours, COCO":
        register_voc(name, root, "test", 2007, CLASSES)
    build: Callable[[str], Any] = build_evaluator
    if kind == "detectron2's, VOC":  # it reads the XML files in its first evaluate()
        build = PascalVOCDetectionEvaluator
    evaluator = build(name)
    read = time.process_time()
    evaluator.reset()
    evaluator.process(inputs, outputs)
    assert evaluator.evaluate()["bbox"]["AP50"] > 10
    end = time.process_time()
    DatasetCatalog.remove(name)
    MetadataCatalog.remove(name)
    return read - start, end - read


def run(args: argparse.Namespace) -> None:
    logging.disable(logging.WARNING)
    # The sizes take turns, so a busy machine slows both. detectron2's evaluator keeps the files
    # that it has parsed, so only one round of it reads them.
    turns = [("ours, VOC", scale) for scale in (1, 10, 1, 10, 1, 10, 1)]
    turns += [("ours, COCO", scale) for scale in (1, 10, 1)] + [("detectron2's, VOC", 1)]
    times: dict[tuple[str, int], list[tuple[float, float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        sets = {scale: _make_set(Path(folder, str(scale)), scale) for scale in (1, 10)}
        gc.freeze()  # so that no contender pays for collecting the benchmark's own objects
        for kind, scale in turns:
            seconds = _seconds(Path(folder, str(scale)), kind, *sets[scale])
            times.setdefault((kind, scale), []).append(seconds)
    medians = {key: [*map(statistics.median, zip(*rounds))] for key, rounds in times.items()}
    rows = [
        [kind, f"{scale}x", *(f"{s:.2f}" for s in (*parts, sum(parts))), f"{growth:.1f}"]
        for (kind, scale), parts in medians.items()
        for growth in [sum(parts) / sum(medians[kind, 1])]
    ]
    headers = ["evaluator", "size", "reading, s", "scoring, s", "both, s", "over 1x"]
    show(f"CPU time; 1x is {IMAGES:,} images and {DETECTIONS:,} detections", headers, rows)
