"""Keeping test images out of training."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from commands import train_command
from detectors import QuietTrainer, register, tiny_config
from detectors import data_problems as problems
from PIL import Image

from d2_syncbn import build_evaluator, build_test_loader
from d2_syncbn.core.errors import InputError
from d2_syncbn.data.train_loader import training_dicts

XML = (
    "<annotation><object><name>a</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax>"
    "<ymax>5</ymax></bndbox></object></annotation>"
)


def flat_folder(root, numbers):
    root.mkdir(parents=True, exist_ok=True)
    for n in numbers:
        Image.new("L", (8, 8), n % 256).save(root / f"{n}.png")
        (root / f"{n}.xml").write_text(XML)
    return root


def config(root, train, test, share=0.0):
    names = ("DATASETS.TRAIN", [train], "DATASETS.TEST", [test])
    return tiny_config(
        root, root / "run", *names, "DATASETS.HOLDOUT", share, "MODEL.ROI_HEADS.NUM_CLASSES", 1
    )


def parts(root, share):
    cfg = config(root, "all", "all", share)
    assert problems(cfg) == ""
    tested = {sample["image_id"] for [sample] in build_test_loader(cfg, "all", mapper=dict)}
    assert tested == set(build_evaluator(cfg, "all")._ids)
    return {record["image_id"] for record in training_dicts(cfg)}, tested


def test_the_parts_are_disjoint_and_adding_images_moves_none(tmp_path, log):
    train, test = parts(flat_folder(tmp_path / "few", range(0, 200, 2)), 0.25)
    more_train, more_test = parts(flat_folder(tmp_path / "more", range(200)), 0.25)
    assert not more_train & more_test
    assert len(more_train | more_test) == 200
    assert train < more_train
    assert test < more_test
    assert 35 < len(more_test) < 65
    assert more_test < parts(tmp_path / "more", 0.5)[1]
    assert "also trained on" not in log.text


@pytest.mark.parametrize("share, cause", [(20.0, "such as 0.2"), (1e-9, "none of the 4 images")])
def test_a_useless_share_is_refused(tmp_path, share, cause):
    with pytest.raises(InputError, match=cause):
        build_test_loader(config(flat_folder(tmp_path, range(4)), "all", "all", share), "all")


def test_two_names_for_the_same_images_are_refused(tmp_path):
    text = problems(config(flat_folder(tmp_path, range(4)), "trainval", "test"))
    assert "the same 4 images" in text
    assert "DATASETS.HOLDOUT" in text


def test_shared_images_are_counted(tmp_path, log):
    flat_folder(tmp_path / "train", range(5))
    flat_folder(tmp_path / "test", range(3, 7))  # two are copies
    shutil.copy(tmp_path / "test/6.png", tmp_path / "test/3.png")  # and then one only a namesake
    assert problems(config(tmp_path, "train", "test", 0.2)) == ""
    assert "1 of the 4 images of the test set 'test'" in log.text
    assert "is ignored" in log.text
    assert problems(config(tmp_path, "train", "train")) == ""
    assert "5 of the 5 images" in log.text


def test_eval_only_on_a_held_out_part_with_precomputed_proposals(shapes, tmp_path):
    ids = [f"trainval_{n:04d}" for n in range(10)]
    boxes, logits = [np.float32([[1, 1, 40, 40]])] * 10, [np.ones(1, np.float32)] * 10
    path = tmp_path / "proposals.pkl"
    path.write_bytes(pickle.dumps({"ids": ids, "boxes": boxes, "objectness_logits": logits}))
    options = (
        "DATASETS.TEST",
        ("trainval",),
        "DATASETS.HOLDOUT",
        0.4,
        "MODEL.LOAD_PROPOSALS",
        True,
    )
    options += ("DATASETS.PROPOSAL_FILES_TEST", (str(path),), "MODEL.WEIGHTS", f"{tmp_path}/w.pth")
    options += ("MODEL.PROPOSAL_GENERATOR.NAME", "PrecomputedProposals")
    torch.save(
        QuietTrainer.build_model(tiny_config(shapes, "", *options)).state_dict(), options[-3]
    )
    command = train_command(shapes, tmp_path, *options, flags=["--eval-only"], ranks=1).finish()
    assert "images of trainval (held out)" in command.output


@pytest.mark.parametrize("classes, refused", [("abx", False), ("bcx", True)])
def test_a_class_may_be_renamed_in_the_test_set_but_not_moved(tmp_path, classes, refused):
    names = []
    for use, listed in (("train", "abc"), ("test", classes)):
        names.append(register(flat_folder(tmp_path / use, [len(use)]), "all", 2012, list(listed)))
        (tmp_path / use / f"{len(use)}.xml").write_text(XML.replace(">a<", ">b<"))
    cfg = config(tmp_path, *names)
    cfg.merge_from_list(["MODEL.ROI_HEADS.NUM_CLASSES", 3])
    assert ("must list every class" in problems(cfg)) == refused
