"""Labels that would train or score wrongly if they were taken as written."""

import json

import numpy as np
import pytest
import torch
from commands import Command
from detectors import FPN_OPTIONS, MASK_OPTIONS, QuietTrainer, data_problems, tiny_config
from detectron2.data import DatasetCatalog
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as rle
from ranks import error_of

from d2_syncbn import build_train_loader, register_voc
from d2_syncbn.data.catalog import ensure_registered
from d2_syncbn.data.coco.run_lengths import check_run_lengths

BOX = [20, 40, 80, 10]


def write(folder, *objects, images=1):
    data = {"categories": [{"id": 1, "name": "a"}]}
    data["images"] = [{"id": n, "file_name": f"{n}.png"} for n in range(images)]
    data["annotations"] = [{"image_id": 0, "category_id": 1, "bbox": BOX, **o} for o in objects]
    for n in range(images):
        Image.new("RGB", (120, 100)).save(folder / f"{n}.png")
    (folder / "set.json").write_text(json.dumps(data))
    return str(folder / "set.json")


def encoded(pixels):
    mask = rle.encode(np.asfortranarray(pixels, np.uint8))
    return {"size": mask["size"], "counts": mask["counts"].decode()}


def filled():
    return encoded(np.pad(np.ones((10, 80)), ((40, 50), (20, 20))))


def test_cvats_rotated_rectangles_become_their_enclosing_boxes(tmp_path, log):
    ensure_registered(
        path := write(tmp_path, *({"attributes": {"rotation": r}} for r in (90, 180.0, "left")))
    )
    boxes = [obj["bbox"] for obj in DatasetCatalog.get(path)[0]["annotations"]]
    assert boxes == [[55, 5, 10, 80], BOX, BOX]
    (tmp_path / "0.xml").write_text(
        "<annotation><object><name>a</name><bndbox><xmin>20</xmin><ymin>40</ymin><xmax>100</xmax>"
        "<ymax>50</ymax></bndbox><attributes><attribute><name>rotation</name><value>90.0</value>"
        "</attribute></attributes></object></annotation>"
    )
    register_voc(str(tmp_path), tmp_path, "all")
    assert DatasetCatalog.get(str(tmp_path))[0]["annotations"][0]["bbox"] == [54, 4, 65, 85]
    assert log.text.count("rotated rectangles, replaced by the upright boxes") == 2


@given(arrays(bool, st.tuples(st.integers(1, 70), st.integers(1, 70))))
def test_property_every_real_mask_passes_and_no_part_of_one(pixels):
    mask = encoded(pixels)
    assert check_run_lengths(mask, *pixels.shape) == mask["counts"]
    for counts in (mask["counts"][:-1], mask["counts"] + "P", repr(mask["counts"].encode())):
        assert "does not fit" in error_of(
            check_run_lengths, mask | {"counts": counts}, *mask["size"]
        )


@pytest.mark.parametrize("cut", [0, 80])
def test_a_damaged_mask_is_refused_with_its_image(tmp_path, cut):
    path = write(tmp_path, {"segmentation": filled() | {"counts": filled()["counts"][:cut]}})
    assert "0.png: the run-length mask does not fit" in error_of(ensure_registered, path)


@pytest.mark.parametrize("size", [[100, 120, 3], [100], 100, None, ["high", "wide"]])
def test_a_bad_mask_size_is_named_in_a_record_that_has_no_size(tmp_path, size):
    mask = filled()
    label = {"category_id": 0, "bbox": BOX, "bbox_mode": 1, "segmentation": mask}
    record = {"file_name": "0.png", "annotations": [label]}
    DatasetCatalog.register(str(tmp_path), lambda: [record])
    cfg = tiny_config("", "", "DATASETS.TRAIN", (str(tmp_path),), "DATASETS.TEST", ())
    assert not data_problems(cfg)
    mask["size"] = size
    assert f'0.png of {str(tmp_path)!r}: "size" is' in data_problems(cfg)


@pytest.mark.parametrize("kind", ["polygon", "bitmask"])
def test_masks_can_be_cropped_also_beside_a_background_image(shapes, tmp_path, kind):
    mask = filled() if kind == "bitmask" else [[20, 40, 100, 40, 100, 50, 20, 50]]
    path = write(tmp_path, {"segmentation": mask}, images=2)
    options = (*FPN_OPTIONS, *MASK_OPTIONS, "DATASETS.TRAIN", (path,), "INPUT.MASK_FORMAT", kind)
    options += ("INPUT.CROP.ENABLED", True, "DATALOADER.FILTER_EMPTY_ANNOTATIONS", False)
    batch = next(build_train_loader(tiny_config(shapes, "", *options)))
    found = {sample["image_id"]: sample["instances"] for sample in batch}
    assert len(found[0].gt_masks) == 1
    assert len(found[1]) == 0


def test_check_data_warns_of_a_file_without_annotations(tmp_path):
    assert "has no boxes" in Command("check-data", "--coco-json", write(tmp_path)).finish().output


def test_weights_with_the_classes_in_another_order_are_warned_of(shapes, tmp_path, log):
    state = QuietTrainer.build_model(tiny_config(shapes, "")).state_dict()
    ours = {"d2_syncbn": {"class_names": ["square", "disc", "triangle"]}}
    torch.save({"model": state, "trainer": ours}, weights := str(tmp_path / "earlier.pth"))
    QuietTrainer(tiny_config(shapes, tmp_path, "MODEL.WEIGHTS", weights)).resume_or_load(False)
    assert "its outputs would change their meaning" in log.text
