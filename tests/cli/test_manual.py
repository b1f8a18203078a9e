"""The commands and YAML blocks of the docs, word for word, with overrides that shrink the runs."""

import json
import os
import re
import shlex
import shutil
from functools import partial

import pytest
import torch
import torchvision
from commands import Command
from detectors import ROOT, data_problems, load_config, metrics, tiny_options
from detectron2.data import DatasetCatalog

from d2_syncbn import register_voc

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
PROGRAMS = {"d2-syncbn ": "", "python tools/train_net.py ": "train "}
SHORT = ["SOLVER.MAX_ITER", 2, "SOLVER.STEPS", (), "TEST.PRECISE_BN.NUM_ITER", 1]
SHORT += ["INPUT.MIN_SIZE_TRAIN", (64,), "INPUT.MIN_SIZE_TEST", 64, "DATALOADER.NUM_WORKERS", 0]
SMALL = ["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", "", "SOLVER.IMS_PER_BATCH", 8, *SHORT]


def commands_of(page):
    text = FENCED.sub("", page.read_text()).replace("\\\n", " ")
    return [line.partition(" #")[0].strip() for line in re.findall(r"^    (\S.*)", text, re.M)]


@pytest.fixture
def folder(shapes, tmp_path):
    """The files that the docs speak of."""
    for name in ("cells", "new_images", "more_photos", "annotations"):
        (tmp_path / name).mkdir()
    for path in (*shapes.glob("JPEGImages/*"), *shapes.glob("Annotations/*")):
        shutil.copy(path, tmp_path / "cells")
    for target in ("photo.jpg", "new_images/a.jpg", "more_photos/b.jpg"):
        shutil.copy(min(shapes.glob("JPEGImages/*")), tmp_path / target)
    links = {"configs": ROOT / "configs", "images": shapes / "JPEGImages", "voc": shapes}
    for name, source in links.items():
        (tmp_path / name).symlink_to(source)
    (tmp_path / "my_project.py").write_text("def add_my_config(cfg):\n    cfg.MY_KEY = 1\n")
    return tmp_path


def follow(page, folder, device="cpu"):
    outputs = []
    for line in commands_of(ROOT / page):
        if line.startswith("./run "):
            continue
        program = next(name for name in PROGRAMS if line.startswith(name))
        words = shlex.split(PROGRAMS[program] + line.removeprefix(program))
        if "timm/resnet18.a1_in1k" in words:  # test_convert_weights.py downloads it
            torch.save(torchvision.models.resnet18().state_dict(), folder / "timm.pth")
            words[1] = "timm.pth"
        if "pascal_voc_R_50" in line:
            words += [*tiny_options(folder / "voc", "")[2:], *SMALL]
        elif "bccd" in line:
            words += SHORT
        if device == "cuda" and words[0] == "train":
            words = on_two_gpus(words)
        outputs.append(Command(*words, prepare=partial(os.chdir, folder)).finish(0, 300).output)
    return outputs


def on_two_gpus(words):
    if "--num-gpus" in words:
        words[words.index("--num-gpus") + 1] = min(2, torch.cuda.device_count())
    backbone = "build_resnet_backbone" if "tiny_resnet" in words else "build_resnet_fpn_backbone"
    return [*words, "MODEL.DEVICE", "cuda", "MODEL.BACKBONE.NAME", backbone]


def test_the_readme(folder, device):
    follow("README.md", folder, device)
    assert metrics(folder / "output")["bn_audit/differing_layers"] == 0
    assert (folder / "drawn/a.jpg").exists() and (folder / "model/model.pth").exists()


def test_training_and_the_commands_that_follow_it(folder):
    state = torchvision.models.resnet18().state_dict()
    moco = {"state_dict": {f"module.encoder_q.{key}": value for key, value in state.items()}}
    torch.save(moco, folder / "moco_v2_200ep_pretrain.pth.tar")
    for page in ("training", "commands", "your-trainer"):
        follow(f"docs/{page}.md", folder)
    assert metrics(folder / "output/all")["val/total_loss"] > 0
    assert all((folder / name).exists() for name in ("precise.pth", "moco.pth", "drawn/b.jpg"))


def test_threads_and_processes_give_the_same_bits(folder):
    *_, compared, verified = follow("docs/fewer-gpus.md", folder)
    assert "The runs computed the same bits" in compared and "all 2 steps" in verified


def test_the_data_page(folder, monkeypatch):
    register_voc(name := str(folder), folder / "voc", "trainval")
    records = DatasetCatalog.get(name)
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    for split, part in (("train", records[:6]), ("val", records[6:])):
        names = [os.path.basename(record["file_name"]) for record in part]
        triangle = {"bbox": [5, 5, 20, 20], "segmentation": [[5, 5, 25, 5, 25, 25]]}
        content = {
            "images": [{"id": n, "file_name": name} for n, name in enumerate(names)],
            "annotations": [{"id": 1, "image_id": 0, "category_id": 2, **triangle}],
            "categories": categories,
        }
        (folder / f"annotations/instances_{split}.json").write_text(json.dumps(content))
    cells, coco, _ = follow("docs/data.md", folder)
    assert "all: 15 images" in cells and "6 images, 1 boxes, 1 masks" in coco
    monkeypatch.chdir(folder)
    for _, text in FENCED.findall((ROOT / "docs/data.md").read_text()):
        (folder / "block.yaml").write_text(text)
        assert data_problems(load_config("block.yaml")) == ""


def test_no_other_block_is_left_out():
    """CI calls ``./run``, and test_docs.py and test_users_script.py run the other fenced blocks."""
    followed = {"README", "training", "commands", "your-trainer", "fewer-gpus", "data"}
    for page in PAGES:
        for line in commands_of(page):
            is_in_ci = line.startswith("./run ") and line in (ROOT / ".ci/run").read_text()
            assert is_in_ci or (page.stem in followed and not line.startswith("./run ")), line
        kinds = {kind for kind, _ in FENCED.findall(page.read_text())} - {"python"}
        assert kinds <= {"README": {"diff"}, "data": {"yaml"}}.get(page.stem, set())
