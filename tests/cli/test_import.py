"""--import, with a user's file and with detectron2's projects."""

import json

import numpy as np
import pytest
import torch
from commands import Command, train_command
from detectors import metrics, saved, tiny_options
from PIL import Image

PARTS = """
from pathlib import Path
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_sem_seg

here = Path(__file__).parent
for name in ("train", "val"):
    folders = str(here / name / "labels"), str(here / name / "images")
    DatasetCatalog.register(name, lambda folders=folders: load_sem_seg(*folders))
    MetadataCatalog.get(name).set(
        stuff_classes=["sky", "road"], ignore_label=255, evaluator_type="sem_seg"
    )

def add_my_config(cfg):
    cfg.MY_KEY = 0
"""
DEEPLAB = """
MY_KEY: 1
MODEL:
  META_ARCHITECTURE: SemanticSegmentor
  DEVICE: cpu
  BACKBONE: {NAME: build_resnet_deeplab_backbone, FREEZE_AT: 0}
  RESNETS: {NORM: naiveSyncBN, STEM_OUT_CHANNELS: 8, RES2_OUT_CHANNELS: 8, WIDTH_PER_GROUP: 2}
  SEM_SEG_HEAD:
    {NAME: DeepLabV3Head, IN_FEATURES: [res4], COMMON_STRIDE: 16, NUM_CLASSES: 2, NORM: naiveSyncBN,
     ASPP_CHANNELS: 8, CONVS_DIM: 8}
DATASETS: {TRAIN: [train], TEST: [val]}
DATALOADER: {NUM_WORKERS: 0}
INPUT:
  MIN_SIZE_TRAIN: [64]
  MIN_SIZE_TEST: 64
  CROP: {ENABLED: True, TYPE: absolute, SIZE: [32, 32], SINGLE_CATEGORY_MAX_AREA: 0.9}
SOLVER:
  {LR_SCHEDULER_NAME: WarmupPolyLR, BASE_LR: 0.01, MAX_ITER: 3, WARMUP_ITERS: 0, IMS_PER_BATCH: 4}
"""


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(("train", "val")):
        for part in ("labels", "images"):
            (tmp_path / name / part).mkdir(parents=True)
        for n in range(3):
            labels = np.uint8(np.indices((64, 64))[0] > 20 + 5 * n + seed)
            Image.fromarray(labels).save(tmp_path / name / f"labels/{n}.png")
            Image.fromarray(200 * labels).save(tmp_path / name / f"images/{n}.jpg")
    (tmp_path / "my_parts.py").write_text(PARTS)
    (tmp_path / "deeplab.yaml").write_text(DEEPLAB)
    return tmp_path


def test_deeplab_trains_with_its_schedule_and_predicts(folder):
    imports = ("--import", "detectron2.projects.deeplab", "--import", folder / "my_parts.py")
    config = ("--config-file", folder / "deeplab.yaml", "OUTPUT_DIR", folder / "run")
    too_many = Command("train", *imports, *config, "MODEL.SEM_SEG_HEAD.NUM_CLASSES", 19)
    assert "has 2 classes" in too_many.finish(1).last_line
    Command("train", *imports, "--num-gpus", 2, *config).finish()
    results = metrics(folder / "run")
    assert results["lr"] == pytest.approx(0.01 * (1 / 3) ** 0.9)
    assert results["sem_seg/pACC"] > 0
    predict = ("predict", folder / "run", folder / "val/images", "--output", folder / "out")
    assert "--import the module" in Command(*predict).finish(1).last_line
    Command(*predict, *imports).finish()
    entries = json.loads((folder / "out/predictions.json").read_text())
    assert len(entries) == 3
    assert entries[0]["regions"][0]["class"] in ("sky", "road")


def test_the_projects_augmentations_follow_their_keys():
    from detectron2.config import get_cfg
    from detectron2.projects.point_rend import add_pointrend_config

    from d2_syncbn.data.mappers import build_train_mapper

    add_pointrend_config(cfg := get_cfg())
    cfg.MODEL.META_ARCHITECTURE = "SemanticSegmentor"
    cfg.INPUT.CROP.ENABLED = cfg.INPUT.COLOR_AUG_SSD = True
    steps = repr(build_train_mapper(cfg).augmentations.augs)
    assert "CategoryAreaConstraint" in steps
    assert "ColorAugSSD" in steps


def _write_whether_registered(job, path):
    from detectron2.data import DatasetCatalog

    path.write_text(str(job.recipe.cfg.MY_KEY == 0 and "val" in DatasetCatalog))


def test_a_spawned_rank_imports_too(folder):
    import multiprocessing

    from d2_syncbn.cli.arguments import build_parser
    from d2_syncbn.cli.common import Job

    flags = ["--import", str(folder / "my_parts.py"), "--config-file", "demo_R_50_C4_narrow.yaml"]
    arguments = Job(build_parser().parse_args(["train", *flags])), folder / "answer"
    process = multiprocessing.get_context("spawn").Process(
        None, _write_whether_registered, args=arguments
    )
    process.start()
    process.join(120)
    assert (folder / "answer").read_text() == "True"


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("gone.py", None, "does not exist"),
        ("bad.py", "\n1 / 0", "line 2"),
        ("json.py", "", "rename"),
    ],
)
def test_a_module_that_cannot_be_imported_gets_one_line(tmp_path, name, text, cause):
    if text is not None:
        (tmp_path / name).write_text(text)
    flags = ("--import", tmp_path / name, "--config-file", "demo_R_50_C4_narrow.yaml")
    command = Command("check-data", *flags).finish(1)
    assert cause in command.last_line
    assert "Traceback" not in command.output


KEYS = """
def add_project_config(cfg):
    cfg.SOLVER.OPTIMIZER = "ADAMW"
    cfg.SOLVER.BACKBONE_MULTIPLIER = 1.0
"""
BUILDERS = """
import torch
from detectron2.evaluation import DatasetEvaluator

def build_optimizer(cfg, model):
    return torch.optim.AdamW(model.parameters(), 1e-4)

class Constant(DatasetEvaluator):
    def evaluate(self):
        return {"own": {"score": 7.0}}

def build_evaluator(cfg, dataset_name):
    return Constant()
"""


def test_a_projects_optimizer_is_used_or_its_key_refused(shapes, tmp_path):
    (tmp_path / "project.py").write_text(KEYS)
    options = {"flags": ("--import", tmp_path / "project.py"), "ranks": 1}
    refused = train_command(shapes, tmp_path / "run", **options).finish(1).output
    assert "reads SOLVER.OPTIMIZER ADAMW, so" in refused
    assert "d2-syncbn run" in refused
    (tmp_path / "project.py").write_text(KEYS + BUILDERS)
    train_command(shapes, tmp_path / "run", **options).finish()
    assert metrics(tmp_path / "run")["own/score"] == 7
    assert "exp_avg" in str(saved(tmp_path / "run")["trainer"]["_trainer"]["optimizer"]["state"])


def test_a_backbone_gets_a_quiet_console_and_statistics_are_not_needed(shapes, tmp_path):
    train_command(shapes, tmp_path / "a", ranks=1).finish()
    model = saved(tmp_path / "a")["model"]
    trunk = {k.removeprefix("backbone."): v for k, v in model.items() if k.startswith("backbone.")}
    torch.save({"model": trunk, "matching_heuristics": True}, tmp_path / "trunk.pth")
    weights = ("MODEL.WEIGHTS", tmp_path / "trunk.pth")
    console = train_command(shapes, tmp_path / "b", *weights, ranks=1).finish().output
    assert "Loaded the backbone" in console
    assert "bbox: AP " in console
    for noise in ("not in the file", "copypaste", "s / iter", "Streaming", "BN audit"):
        assert noise not in console
    assert "copypaste" in (tmp_path / "b/log.txt").read_text()

    torch.save({k: v for k, v in model.items() if "running_" not in k}, tmp_path / "bare.pth")
    for name in ("a/model_final.pth", "bare.pth"):
        files = ("--checkpoint", tmp_path / name, "--output", tmp_path / f"new_{name[0]}.pth")
        config = ("--config-file", "demo_R_50_C4_narrow.yaml", *tiny_options(shapes, tmp_path))
        Command("recalibrate", *files, *config).finish()
    for key, value in saved(tmp_path, "new_a.pth")["model"].items():
        torch.testing.assert_close(saved(tmp_path, "new_b.pth")["model"][key], value)
