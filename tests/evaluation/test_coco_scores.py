"""Our COCO AP is pycocotools' on the same file."""

import json
import uuid

import numpy as np
import pytest
import torch
from detectors import MetricsTrainer, data_problems, metrics, tiny_config, train
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import Boxes, BoxMode, Instances
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from d2_syncbn import build_evaluator

SIZE = 200


def write(folder, objects, images=1):
    for n in range(images):
        Image.new("RGB", (SIZE, SIZE), n).save(folder / f"{n}.png")
    data = {"info": {}, "categories": [{"id": n, "name": f"c{n}"} for n in (1, 2)]}
    data["images"] = [
        {"id": n, "file_name": f"{n}.png", "width": SIZE, "height": SIZE} for n in range(images)
    ]
    data["annotations"] = [{"id": n, **obj} for n, obj in enumerate(objects, 1)]
    (folder / "set.json").write_text(json.dumps(data))
    return str(folder / "set.json")


def score(evaluator, detections, images=1):
    evaluator.reset()
    for n in range(images):
        own = [found for found in detections if found["image_id"] == n]
        boxes = torch.tensor([found["bbox"] for found in own]).view(-1, 4)
        found = Instances((SIZE, SIZE), scores=torch.tensor([d.get("score", 1.0) for d in own]))
        found.pred_boxes = Boxes(torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1))
        found.pred_classes = torch.tensor([d["category_id"] - 1 for d in own]).long()
        evaluator.process([{"image_id": n}], [{"instances": found}])
    return evaluator.evaluate()["bbox"]


@pytest.mark.parametrize("seed", range(12))
def test_property_drawn_files(tmp_path, seed):
    """Boxes reach over the edge, lie outside, are flat, are crowds, or say "ignore"."""
    rng, objects, detections = np.random.default_rng(seed), [], []
    for _ in range(40):
        box = [*rng.integers(-60, 210, 2).tolist(), *rng.choice([0, 9, 40, 120], 2).tolist()]
        where = {"image_id": int(rng.integers(3)), "category_id": int(rng.integers(1, 3))}
        flags = {key: int(rng.random() < 0.15) for key in ("iscrowd", "ignore")}
        objects.append({**where, **flags, "bbox": box, "area": box[2] * box[3] * rng.random()})
        for _ in range(rng.integers(3)):
            near = (np.array(box) + rng.integers(0, 6, 4)).tolist()
            detections.append({**where, "bbox": near, "score": rng.integers(1, 9).item() / 8})
    path = write(tmp_path, objects, 4)
    ours, truth = score(build_evaluator(path), detections, 4), COCO(path)
    reference = COCOeval(truth, truth.loadRes(detections), "bbox")
    for stage in (reference.evaluate, reference.accumulate, reference.summarize):
        stage()
    expected = [100 * value if value >= 0 else np.nan for value in reference.stats[:6]]
    names = ("AP", "AP50", "AP75", "APs", "APm", "APl")
    assert [ours[name] for name in names] == pytest.approx(expected, abs=1e-9, nan_ok=True)


def test_the_limit_of_detections_is_the_configs(shapes, tmp_path, log):
    boxes = [[12 * (n % 15), 12 * (n // 15), 10, 10] for n in range(150)]
    objects = [{"image_id": 0, "category_id": 1, "bbox": box} for box in boxes]
    path, results = write(tmp_path, objects), {}
    for limit in (100, 300):
        options = ("DATASETS.TRAIN", (), "DATASETS.TEST", (path,), "MODEL.ROI_HEADS.NUM_CLASSES", 2)
        cfg = tiny_config(shapes, tmp_path, *options, "TEST.DETECTIONS_PER_IMAGE", limit)
        log.clear()
        assert not data_problems(cfg)
        assert ("1 images of" in log.text and "more than 100 objects" in log.text) == (limit == 100)
        results[limit] = score(build_evaluator(cfg, path), objects)
    assert results[100]["AP"] == pytest.approx(66.34, abs=0.01)
    assert results[300]["AP"] == pytest.approx(100)
    assert results[300]["max_detections"] == 300
    assert "max_detections" not in results[100]


def test_a_registered_set_is_scored_against_its_labels_of_now(tmp_path):
    name, obj = uuid.uuid4().hex, {"category_id": 0, "bbox_mode": BoxMode.XYWH_ABS}
    record = {"image_id": 0, "file_name": "0.png", "width": SIZE, "height": SIZE}
    DatasetCatalog.register(name, lambda: [{**record, "annotations": [dict(obj)]}])
    MetadataCatalog.get(name).thing_classes = ["c1"]
    for obj["bbox"] in ([0, 0, 20, 20], [90, 90, 20, 20]):
        perfect = [{"image_id": 0, "category_id": 1, "bbox": obj["bbox"]}]
        evaluator = build_evaluator(name, output_dir=str(tmp_path))
        assert score(evaluator, perfect)["AP"] == pytest.approx(100)


def test_test_time_augmentation_is_reported(shapes, tmp_path):
    options = ("TEST.AUG.ENABLED", True, "TEST.AUG.MIN_SIZES", (64,), "SOLVER.MAX_ITER", 1)
    train(tiny_config(shapes, tmp_path, *options), False, MetricsTrainer)
    assert {"bbox/AP", "bbox_TTA/AP"} <= metrics(tmp_path).keys()
    plain, augmented = (
        [path.read_text() for path in sorted(tmp_path.glob(f"{folder}/**/*.txt"))]
        for folder in ("inference", "inference_TTA")
    )
    assert any(augmented)
    assert plain != augmented
