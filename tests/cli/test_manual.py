"""The commands and YAML blocks of the docs, word for word, with overrides that shrink the runs."""

import json
import os
import re
import runpy
import shlex
import shutil
import sys
from functools import partial

import pytest
import torch
import torchvision
from commands import Command
from detectors import ROOT, data_problems, load_config, metrics, tiny_options
from detectron2.data import DatasetCatalog

from d2_syncbn import register_voc
from d2_syncbn.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
OTHER_BLOCKS = [("diff", "your-trainer"), ("sh", "run")]
TRAIN_PY = """
import torch
import torch.distributed as dist

dist.init_process_group("nccl")
total = torch.ones(1, device=f"cuda:{dist.get_rank()}")
dist.all_reduce(total)
print(f"ranks: {int(total)}")  # one write, which the other rank's cannot split
"""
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
    links["datasets/bccd"] = shapes
    (tmp_path / "datasets").mkdir()
    for name, source in links.items():
        (tmp_path / name).symlink_to(source)
    (tmp_path / "my_project.py").write_text("def add_my_config(cfg):\n    cfg.MY_KEY = 1\n")
    (tmp_path / "train.py").write_text(TRAIN_PY)
    state = torchvision.models.resnet18().state_dict()
    torch.save(state, tmp_path / "timm.pth")
    moco = {"state_dict": {f"module.encoder_q.{key}": value for key, value in state.items()}}
    torch.save(moco, tmp_path / "moco_v2_200ep_pretrain.pth.tar")
    write_coco_files(tmp_path)
    return tmp_path


def write_coco_files(folder):
    register_voc(str(folder), folder / "voc", "trainval")
    records = DatasetCatalog.get(str(folder))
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


def run_script(path, arguments):
    sys.argv = [str(path), *arguments]
    runpy.run_path(str(path), run_name="__main__")


def follow(lines, folder, device="cpu"):
    """What the commands print."""
    output = ""
    for line in lines:
        program, *words = shlex.split(line)
        entry = main
        if program == "python":
            entry = partial(run_script, ROOT / words.pop(0))
            words[words.index("--num-gpus") + 1] = 2
            words += ["SEED", 0]  # half of all seeds hide the bug in so short a run
        else:
            assert program == "d2-syncbn", line
        if "timm/resnet18.a1_in1k" in words:  # test_convert_weights.py downloads it
            words[1] = "timm.pth"
        if "pascal_voc_R_50" in line:
            words += [*tiny_options(folder / "voc", "")[2:], *SMALL]
            if program == "python":  # the bug needs batches of different sizes
                words += ["TEST.PRECISE_BN.NUM_ITER", 4, "INPUT.MIN_SIZE_TRAIN", (48, 64, 80, 96)]
        elif "bccd" in line:
            words += SHORT
        if words[0] == "report":  # as the shell would
            words[1:2] = sorted(folder.glob(words[1]))
        if words[0] == "verify":  # its ranks are new interpreters
            words[1:1] = ["--import", ROOT / "tests/detectors.py"]
        if words[0] == "run":
            words = ["2" if word == "8" else word for word in words]
        if device == "cuda" and (words[0] == "train" or program == "python"):
            words = on_two_gpus(words)
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        env = {"PATH": path, "PET_LOCAL_ADDR": "127.0.0.1"}
        command = Command(*words, env=env, prepare=partial(os.chdir, folder), entry=entry)
        output += command.finish(0, 300).output
    return output


def own_commands(page):
    """Without those of another project, whose script is not at hand."""
    lines = commands_of(page)
    return [line for line in lines if not line.startswith("./run ") and "two_machines" not in line]


def on_two_gpus(words):
    if "--num-gpus" in words:
        words[words.index("--num-gpus") + 1] = min(2, torch.cuda.device_count())
    backbone = "build_resnet_backbone" if "tiny_resnet" in words else "build_resnet_fpn_backbone"
    return [*words, "MODEL.DEVICE", "cuda", "MODEL.BACKBONE.NAME", backbone]


# What a page's commands must print and write, beyond ending well. Any other page is followed too.
EXPECTED = {
    "README": (["ranks: 2"], ["drawn/a.jpg", "model/model.pth", "table/curves.png"]),
    "run": (["ranks: 2"], []),
    "training": (["val/total_loss"], ["output/all/model_best.pth"]),
    "commands": ([], ["precise.pth", "moco.pth", "drawn/b.jpg", "table/scores.csv"]),
    "fewer-gpus": (["The runs computed the same bits", "The config repeats"], []),
    "data": (["all: 15 images", "6 images, 1 boxes, 1 masks"], []),
}


@pytest.mark.parametrize("page", list(filter(own_commands, PAGES)), ids=lambda page: page.stem)
def test_a_pages_commands(folder, page):
    lines = own_commands(page)
    if "output/voc" in lines[0] and "d2-syncbn train" not in lines[0]:
        lines.insert(0, own_commands(ROOT / "docs/training.md")[0])  # which makes that run
    output = follow(lines, folder)
    texts, files = EXPECTED.get(page.stem, ([], []))
    assert [text for text in texts if text not in output] == []
    assert [name for name in files if not (folder / name).exists()] == []
    if page.stem == "README":
        stock, ours = (
            metrics(folder / run)["bn_audit/differing_layers"] for run in ("stock", "ours")
        )
        assert stock > ours == 0


@pytest.mark.gpu
def test_the_readme_on_gpus(folder):
    assert "ranks: 2" in follow(own_commands(ROOT / "README.md"), folder, "cuda")
    assert metrics(folder / "output")["bn_audit/differing_layers"] == 0
    assert (folder / "drawn/a.jpg").exists()
    assert (folder / "model/model.pth").exists()


def test_every_other_block_is_run_too(folder, monkeypatch):
    """CI calls ``./run``, and test_docs.py and test_users_script.py run Python and the diff."""
    monkeypatch.chdir(folder)
    for page in PAGES:
        for line in set(commands_of(page)) - set(own_commands(page)):
            assert line in (ROOT / ".ci/run").read_text() or "two_machines" in line
        for kind, text in FENCED.findall(page.read_text()):
            if kind == "yaml":
                (folder / "block.yaml").write_text(text)
                assert data_problems(load_config("block.yaml")) == ""
            else:
                assert kind == "python" or (kind, page.stem) in OTHER_BLOCKS
