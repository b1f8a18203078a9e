import json

import numpy as np
import pytest
import torch
from coco_sets import change, clean, write
from detectors import FPN_OPTIONS, data_problems, tiny_config, train
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json, register_coco_instances
from detectron2.data.detection_utils import read_image
from detectron2.structures import Boxes, Instances
from PIL import Image
from pycocotools import mask as rle

from d2_syncbn import build_evaluator
from d2_syncbn.data.catalog import ensure_registered


def contents(name):
    ensure_registered(name)
    return MetadataCatalog.get(name).thing_classes, [
        [read_image(r["file_name"])[0, 0].tolist(), r["width"], r["height"]]
        + [(obj["category_id"], obj["bbox"], obj["iscrowd"]) for obj in r["annotations"]]
        for r in DatasetCatalog.get(name)
    ]


def perfect_score(name, found_in=None):
    evaluator = build_evaluator(name)
    evaluator.reset()
    ensure_registered(found_in or name)
    for record in DatasetCatalog.get(found_in or name):
        boxes = torch.tensor([obj["bbox"] for obj in record["annotations"]]).float()
        found = Instances((48, 64), scores=torch.ones(len(boxes)))
        found.pred_boxes = Boxes(torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1))
        found.pred_classes = torch.tensor([obj["category_id"] for obj in record["annotations"]])
        evaluator.process([record], [{"instances": found}])
    return evaluator.evaluate()["bbox"]


def from_zero(data):
    for part in ("images", "categories"):
        data = change(data, part, id=lambda e: e["id"] - 1)
    keys = ("id", "image_id", "category_id")
    return change(data, "annotations", **{key: lambda e, key=key: e[key] - 1 for key in keys})


def roboflow(data):
    data = change(from_zero(data), "annotations", category_id=lambda e: e["category_id"] + 1)
    data = change(data, "categories", id=lambda e: e["id"] + 1, supercategory=lambda e: "dog")
    data["categories"].insert(0, {"id": 0, "name": "dog", "supercategory": "none"})
    return change(data, "annotations", segmentation=lambda e: [])


def label_studio(data):
    name = {"file_name": lambda e: "\\data\\upload\\1\\" + e["file_name"].replace(" ", "%20")}
    data = change(from_zero(data), "images", width=lambda e: None, **name)
    return change(data, "annotations", segmentation=lambda e: [], ignore=lambda e: 0)


def with_gaps(data):
    data = change(data, "categories", id=lambda e: 10 * e["id"])
    data["categories"].reverse()
    return change(data, "annotations", category_id=lambda e: 10 * e["category_id"], id=lambda e: 7)


def as_strings(data):
    data = change(data, "images", id=lambda e: f"im{e['id']}", width=lambda e: "64")
    fields = {"image_id": lambda e: f"im{e['image_id']}", "iscrowd": lambda e: False}
    return change(data, "annotations", bbox=lambda e: list(map(str, e["bbox"])), **fields)


BARE = change(from_zero(clean()), "annotations", area=None, iscrowd=None, segmentation=None)
del BARE["info"]
EXPORTS = {
    "bare": (BARE, {}),
    "cvat": (clean(), {"name": "annotations/instances_default.json", "images": "images/default"}),
    "coco": (clean(), {"name": "annotations/instances_val2017.json", "images": "val2017"}),
    "roboflow": (roboflow(clean()), {"name": "train/_annotations.coco.json", "images": "train"}),
    "label studio": (label_studio(clean()), {"name": "result.json", "images": "images"}),
    "gaps": (with_gaps(clean()), {}),
    "strings": (as_strings(clean()), {}),
    "no boxes, only masks": (change(clean(), "annotations", bbox=lambda e: []), {}),
    "upper case": (change(clean(), "images", file_name=lambda e: e["file_name"].upper()), {}),
    **{name: (clean(), {"encoding": name}) for name in ("utf-8-sig", "utf-16")},
    "via": (clean() | {"categories": clean()["categories"] * 3}, {}),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_files_as_tools_export_them(tmp_path, export):
    data, options = EXPORTS[export]
    name = write(tmp_path / "tool", data, **options)
    assert contents(name) == contents(write(tmp_path / "clean", clean()))
    scores = perfect_score(name)
    assert [scores[key] for key in ("AP", "APs", "AP-café")] == pytest.approx([100] * 3)


def test_a_clean_file_reads_as_detectron2_reads_it(tmp_path):
    ensure_registered(name := write(tmp_path, clean()))
    assert DatasetCatalog.get(name) == load_coco_json(name, str(tmp_path), f"stock {tmp_path}")
    assert MetadataCatalog.get(name).keypoint_flip_map == [("left_eye", "right_eye")]


def problems(train, test, *overrides):
    cfg = tiny_config("", "", "DATASETS.TRAIN", train, "DATASETS.TEST", test, *overrides)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 2
    return data_problems(cfg)


def test_a_set_that_detectron2_registered_gets_the_checks_and_the_right_score(tmp_path):
    path = write(tmp_path, BARE)
    for name in ("first", "second"):
        register_coco_instances(f"{tmp_path}{name}", {}, path, str(tmp_path))
    assert perfect_score(f"{tmp_path}first")["AP"] == pytest.approx(100)
    (tmp_path / "im 2.jpg").unlink()
    assert "lacks 1 of its images" in problems([], [f"{tmp_path}second"])


@pytest.mark.parametrize(
    "part, fields, cause",
    [
        ("images", {"file_name": lambda e: "gone.jpg"}, "gone.jpg: the image is missing"),
        ("images", {"width": lambda e: 128}, "given as 128x48"),
        ("images", {"id": lambda e: 1}, "another image has its id"),
        ("annotations", {"image_id": lambda e: 9}, "no image has its image_id, 9"),
        ("annotations", {"category_id": lambda e: 0}, "no category has the id 0"),
        ("annotations", {"bbox": lambda e: [0.1, 0.2, 0.5, 0.5]}, "look normalised"),
        ("annotations", {"bbox": lambda e: [30, 20, 60, 40]}, "would fit as [x0, y0, x1, y1]"),
        ("annotations", {"bbox": lambda e: [1, 2, float("nan"), 4]}, "Write numbers"),
        ("annotations", {"keypoints": lambda e: [1, 2]}, '"keypoints" has 2 numbers'),
        ("annotations", {"segmentation": lambda e: {"size": [4, 4], "counts": [16]}}, "[48, 64]"),
        ("annotations", {"iscrowd": lambda e: 1}, '"iscrowd": 1'),
        ("categories", {"name": lambda e: "dog"}, "several categories are named dog"),
    ],
)
def test_a_fault_is_named_before_training(tmp_path, part, fields, cause):
    assert cause in problems([write(tmp_path, change(clean(), part, **fields))], [])


def test_files_that_are_not_coco(tmp_path):
    for text, cause in (('{"images": [', "JSON is broken"), ("[]", "COCO format"), ("", "broken")):
        (tmp_path / "a.json").write_text(text)
        assert cause in problems([str(tmp_path / "a.json")], [])
    with (tmp_path / "a.json").open("w") as file:
        file.truncate(3 << 30)
    assert "limit of 2048 MiB" in problems([str(tmp_path / "a.json")], [])
    assert "does not exist" in problems([str(tmp_path / "b.json")], [])


def test_what_the_model_needs_of_a_file(tmp_path):
    name, bare = write(tmp_path, clean()), write(tmp_path, BARE, "bare.json")
    assert 'have no "segmentation"' in problems([bare], [], "MODEL.MASK_ON", True)
    assert "NUM_KEYPOINTS to 3" in problems([name], [], "MODEL.KEYPOINT_ON", True)
    keypoints = ("MODEL.KEYPOINT_ON", True, "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS", 3)
    assert "OKS_SIGMAS" in problems([], [name], *keypoints)
    mask = {"size": [48, 64], "counts": [100, 50, 48 * 64 - 150]}
    runs = write(tmp_path, change(clean(), "annotations", segmentation=lambda e: mask), "rle.json")
    assert "bitmask" in problems([runs], [], "MODEL.MASK_ON", True)
    other = change(clean(1), "categories", name=lambda e: e["name"] + "s")
    assert "must list every class" in problems([name], [write(tmp_path / "val", other)])
    one = change(clean(), "annotations", category_id=lambda e: 1)
    one["categories"].pop()
    assert "has 1 classes. Set it to 1" in problems([write(tmp_path, one, "one.json")], [])


def test_the_image_root(tmp_path):
    name = write(tmp_path, clean(), images="elsewhere")
    assert "DATASETS.COCO.IMAGE_ROOT" in problems([name], [])
    assert problems([name], [], "DATASETS.COCO.IMAGE_ROOT", str(tmp_path / "elsewhere")) == ""


@pytest.mark.parametrize("orientation", range(2, 9))
def test_boxes_masks_and_keypoints_follow_an_exif_rotation(tmp_path, orientation):
    data, pixels, exif = clean(1), np.zeros((48, 64), np.uint8), Image.Exif()
    pixels[5:35, 5:25], exif[0x0112] = 128, orientation
    mask = rle.encode(np.asfortranarray(pixels // 128))
    pixels[20, 14] = 255
    data["annotations"][1]["segmentation"] = {**mask, "counts": mask["counts"].decode()}
    data["images"][0]["file_name"] = "a.png"
    data["images"].append({"id": 2, "file_name": "proof.png", "width": 64, "height": 48})
    name = write(tmp_path, data)
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "proof.png", exif=exif)
    ensure_registered(name)
    [record, _] = DatasetCatalog.get(name)
    shown, (first, second) = read_image(record["file_name"]), record["annotations"]
    polygon = rle.merge(rle.frPyObjects(first["segmentation"], *shown.shape))
    assert (rle.decode(polygon) == (shown > 0)).all()
    assert (rle.decode(second["segmentation"]) == (shown > 0)).all()
    assert first["bbox"] == rle.toBbox(polygon).tolist()
    assert shown[int(first["keypoints"][1]), int(first["keypoints"][0])] == 255


def test_masks_and_keypoints_train_and_are_scored_on_a_held_out_part(tmp_path):
    names = [write(tmp_path, from_zero(clean(8)))]
    options = {"DATASETS.TRAIN": names, "DATASETS.TEST": names, "DATASETS.HOLDOUT": 0.4}
    options |= {"MODEL.MASK_ON": True, "MODEL.KEYPOINT_ON": True, "MODEL.ROI_HEADS.NUM_CLASSES": 2}
    options |= {"MODEL.ROI_MASK_HEAD.CONV_DIM": 8, "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,)}
    options |= {"MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 3, "TEST.KEYPOINT_OKS_SIGMAS": [0.1] * 3}
    options |= {"INPUT.MIN_SIZE_TEST": 48, "SEED": 0}
    words = [word for option in options.items() for word in option]
    trainer = train(tiny_config("", tmp_path / "run", *FPN_OPTIONS, *words))
    latest = trainer.storage.latest()
    assert {"loss_mask", "loss_keypoint", "bbox/AP", "segm/AP", "keypoints/AP"} <= latest.keys()
    [results] = tmp_path.glob("run/inference/*/coco_instances_results.json")
    scored = {entry["image_id"] for entry in json.loads(results.read_text())}
    [trained] = trainer.cfg.DATASETS.TRAIN
    assert scored == set(range(8)) - {record["image_id"] for record in DatasetCatalog.get(trained)}


def keypoint_ap(name):
    evaluator = build_evaluator(name, kpt_oks_sigmas=(0.1,) * 3)
    evaluator.reset()
    for record in DatasetCatalog.get(name):
        objects = record["annotations"]
        found = Instances((48, 64), scores=torch.ones(2), pred_classes=torch.arange(2))
        found.pred_boxes = Boxes(torch.tensor([[5.0, 5, 25, 35], [34, 5, 54, 35]]))
        points = torch.tensor([obj["keypoints"] for obj in objects]).view(2, 3, 3)
        found.pred_keypoints = points + 0.25  # a model is never exact
        evaluator.process([record], [{"instances": found}])
    return evaluator.evaluate()["keypoints"]["AP"]


@pytest.mark.parametrize(
    "field, value", [("area", 0), ("area", 1), ("num_keypoints", 0), ("bbox", [0, 0, 0, 0])]
)
def test_a_placeholder_is_filled_in(tmp_path, log, field, value):
    name = write(tmp_path, change(clean(), "annotations", **{field: lambda e: value}))
    assert contents(name) == contents(write(tmp_path, clean(), "clean.json"))
    assert keypoint_ap(name) == pytest.approx(100)
    assert "placeholders" in log.text
    if field != "bbox":
        register_coco_instances(f"{name} of detectron2", {}, name, tmp_path)
        assert keypoint_ap(f"{name} of detectron2") == pytest.approx(100)


@pytest.mark.parametrize("file, images", [("{}/labels.json", "{}/data"), ("{}_coco.json", "{}")])
def test_each_file_finds_its_own_images(tmp_path, file, images):
    for split in ("train", "val"):
        write(tmp_path, clean(), file.format(split), images.format(split))
    for split in ("train", "val"):
        ensure_registered(name := str(tmp_path / file.format(split)))
        assert MetadataCatalog.get(name).image_root == str(tmp_path / images.format(split))


@pytest.mark.parametrize("lacks_one", [False, True])
def test_classes_match_by_name(tmp_path, lacks_one):
    data = change(clean(2), "categories", id=lambda e: 3 - e["id"])
    data = change(data, "annotations", category_id=lambda e: 3 - e["category_id"])
    if lacks_one:
        del data["categories"][0]
        data["annotations"] = [e for e in data["annotations"] if e["category_id"] == 1]
    names = write(tmp_path, clean()), write(tmp_path / "val", data)
    options = "DATASETS.TRAIN", names[:1], "DATASETS.TEST", names[1:]
    cfg = tiny_config("", tmp_path, *options, "MODEL.ROI_HEADS.NUM_CLASSES", 2)
    assert data_problems(cfg) == ""
    evaluator = build_evaluator(cfg, names[1])
    evaluator.reset()
    for record in DatasetCatalog.get(names[1]):
        assert record["annotations"][-1]["category_id"] == 1
        dog = Instances((48, 64), scores=torch.ones(1), pred_classes=torch.tensor([1]))
        dog.pred_boxes = Boxes(torch.tensor([[34.0, 5, 54, 35]]))
        evaluator.process([record], [{"instances": dog}])
    scores = evaluator.evaluate()["bbox"]
    assert scores["AP-dog"] == pytest.approx(100)
    assert np.isnan(scores["AP-café"]) if lacks_one else scores["AP-café"] == 0
