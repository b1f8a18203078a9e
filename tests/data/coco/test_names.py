"""The names in a COCO file: their encoding, and the sides of keypoints."""

import copy
from pathlib import Path

import pytest
from coco_sets import change, clean, write
from detectors import FPN_OPTIONS, data_problems, load_config, tiny_config
from detectron2.config import instantiate
from test_coco import contents

from d2_syncbn.core.errors import InputError
from d2_syncbn.data.keypoints import flip_pairs
from d2_syncbn.data.mappers import build_train_mapper
from d2_syncbn.recipe import recipe_of

LEGS = [f"{leg}leg{{}}{n}" for leg in ("fore", "mid", "hind") for n in range(1, 5)]


@pytest.mark.parametrize(
    "data",
    [
        change(clean(), "categories", name=lambda e: f"kočka {e['id']}"),
        change(clean(), "categories", name=lambda e: e["id"], keypoints=lambda e: ["č", "a", "b"]),
        change(
            change(clean(), "categories", name=lambda e: e["id"]), "images", file_name=lambda e: "č"
        ),
    ],
)
def test_a_name_that_does_not_decode_is_refused(tmp_path, data):
    with pytest.raises(InputError, match=r"(?s)set\.json.*save it as UTF-8"):
        contents(write(tmp_path, data, encoding="cp1250"))


def test_bytes_that_do_not_decode_do_no_harm_in_an_unused_field(tmp_path):
    path = Path(write(tmp_path / "a", clean() | {"info": {"by": "@"}}))
    path.write_bytes(path.read_bytes().replace(b"@", b"\xe8\xff"))
    assert contents(str(path)) == contents(write(tmp_path / "b", clean()))


@pytest.mark.parametrize(
    "pairs",
    [
        [(part.format("L"), part.format("R")) for part in ("eye{}", *LEGS, "wing{}")],
        [("lwrist", "rwrist"), ("lear", "rear"), ("LAnkle", "RAnkle"), ("L_EYE", "R_EYE")],
        [("Left_Eye", "right_eye"), ("左目", "右目"), ("hip_l", "hip_r"), ("TL", "TR")],
        [("left_eye_left", "right_eye_right"), ("left_eye_right", "right_eye_left")],
    ],
)
def test_sides_are_paired_in_many_spellings(pairs):
    lefts, rights = zip(*pairs)
    assert flip_pairs(["head", "tail", "thorax", *lefts, *sorted(rights)]) == pairs


def with_points(folder, names):
    return write(folder, change(clean(), "categories", keypoints=lambda e: names))


def keypoint_config(folder, names, *overrides):
    data = ["DATASETS.TRAIN", (with_points(folder, names),), "DATASETS.TEST", ()]
    head = ["MODEL.KEYPOINT_ON", True, "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS", 3]
    classes = ["MODEL.ROI_HEADS.NUM_CLASSES", 2]
    return tiny_config("", folder, *FPN_OPTIONS, *data, *head, *classes, *overrides)


@pytest.mark.parametrize("names", [["nose", "left_eye", "eye_b"], ["1", "2", "3"]])
def test_names_that_may_be_sides_are_refused_until_the_pairs_are_given(tmp_path, names, log):
    key = "INPUT.KEYPOINT_FLIP_PAIRS"
    assert f"Set {key}" in data_problems(keypoint_config(tmp_path, names))
    assert not data_problems(keypoint_config(tmp_path, names, "INPUT.RANDOM_FLIP", "none"))
    assert "'tail'" in data_problems(keypoint_config(tmp_path, names, key, [[names[1], "tail"]]))
    for pairs, indices in (([], [0, 1, 2]), ([names[1:]], [0, 2, 1])):
        cfg = keypoint_config(tmp_path, names, key, copy.deepcopy(pairs))
        assert not data_problems(cfg)
        assert list(build_train_mapper(cfg).keypoint_hflip_indices) == indices
    assert f"swaps {names[1]} and {names[2]}" in log.text


def test_a_lazy_mapper_gets_the_pairs(tmp_path):
    cfg = load_config("pascal_voc_R_50_C4_24k.py")
    cfg.dataloader.train.dataset.names = with_points(tmp_path, ["a", "left", "b"])
    cfg.dataloader.evaluator = None
    cfg.dataloader.train.mapper.use_keypoint = True
    cfg.model.roi_heads.num_classes = 2
    assert "flip" in recipe_of(cfg).needs()
    cfg.train.keypoint_flip_pairs = [["left", "a"]]
    recipe = recipe_of(cfg).for_training()
    assert not data_problems(recipe.cfg)
    assert list(instantiate(recipe.cfg.dataloader.train.mapper).keypoint_hflip_indices) == [1, 0, 2]


def test_images_without_objects_get_a_line(tmp_path, log):
    data = clean()
    del data["annotations"][2:]
    sets = ["DATASETS.TRAIN", (write(tmp_path, data),), "DATASETS.TEST", ()]
    data_problems(tiny_config("", tmp_path, *sets, "DATALOADER.FILTER_EMPTY_ANNOTATIONS", False))
    assert "no objects" not in log.text
    data_problems(tiny_config("", tmp_path, *sets, "DATALOADER.FILTER_EMPTY_ANNOTATIONS", True))
    assert "2 of the 3 images" in log.text
