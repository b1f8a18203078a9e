"""The trainer's own work in one process, beside ``DefaultTrainer`` on the same config."""

import argparse
import io
import itertools
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor, DefaultTrainer, HookBase
from detectron2.utils.events import JSONWriter
from detectron2.utils.visualizer import Visualizer

from d2_syncbn import SyncBNTrainer, register_voc
from d2_syncbn.cli import main as command

from ..common import changed, data_folder, load_config, voc_recipe
from ..report import Timing
from .timing import compare, row

_NO_EXTRAS = ("TEST.PRECISE_BN.ENABLED", False, "DATALOADER.NUM_WORKERS", 0)
_THIN = (
    *("MODEL.RESNETS.RES2_OUT_CHANNELS", 8, "MODEL.RESNETS.STEM_OUT_CHANNELS", 4),
    *("MODEL.RESNETS.WIDTH_PER_GROUP", 2, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 4),
    *("INPUT.MIN_SIZE_TRAIN", (32,), "MODEL.WEIGHTS", "", "SOLVER.BASE_LR", 1e-6),
)
_PLAIN = ("MODEL.RESNETS.NORM", "BN")


class Ours(SyncBNTrainer):
    def build_writers(self) -> list[Any]:
        return [JSONWriter(f"{self.cfg.OUTPUT_DIR}/metrics.json")]


class Stock(DefaultTrainer):
    build_writers = Ours.build_writers  # type: ignore[assignment]


class _Enough(Exception):
    """Ends a run before its last checkpoint."""


class _Clock(HookBase):
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.times: list[float] = []

    def before_step(self) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > self.steps:
            raise _Enough


def _clocked(trainer_class: type, cfg: CfgNode, steps: int) -> tuple[Any, list[float]]:
    """The trainer, and the time before each step."""
    trainer = trainer_class(cfg)
    trainer.resume_or_load(False)
    clock = _Clock(steps)
    trainer.register_hooks([clock])
    try:
        trainer.train()
    except _Enough:
        return trainer, clock.times
    raise AssertionError("The run was too short.")


def _pair(cfg: CfgNode, folder: Path) -> tuple[CfgNode, CfgNode]:
    """A config for each trainer. detectron2's has local BN, which is all that one rank needs."""
    cfg = changed(cfg, *_NO_EXTRAS, "SOLVER.IMS_PER_BATCH", 2, "DATASETS.TEST", ())
    name = f"stock {folder.name}"
    register_voc(name, cfg.DATASETS.VOC.ROOT, cfg.DATASETS.TRAIN[0])
    stock = changed(cfg, "DATASETS.TRAIN", (name,), "OUTPUT_DIR", str(folder / "stock"))
    stock.DATALOADER.SAMPLER_TRAIN = "TrainingSampler"
    (folder / "stock").mkdir(parents=True)
    stock.MODEL.ROI_HEADS.NUM_CLASSES = len(MetadataCatalog.get(name).thing_classes)
    assert DatasetCatalog.get(name)
    return changed(cfg, "OUTPUT_DIR", str(folder / "ours")), stock


def _steps(work: str, cfg: CfgNode, folder: Path, steps: int) -> list[str]:
    seconds: dict[type, list[float]] = {Ours: [], Stock: []}
    pairs = list(zip(seconds, _pair(cfg, folder)))
    for _, (trainer_class, own) in itertools.product(range(7), pairs):
        _, times = _clocked(trainer_class, own, steps + 2)
        seconds[trainer_class].append((times[-1] - times[2]) / steps)
    ours, stock = map(Timing, seconds.values())
    return row(work, "`DefaultTrainer`", ours, stock)


def _resume(trainer: Any) -> None:
    Path(trainer.cfg.OUTPUT_DIR, "model_final.pth").touch()  # so that each round checks it anew
    trainer.resume_or_load(True)


def _start_and_resume(cfg: CfgNode, folder: Path) -> list[list[str]]:
    ours, stock = _pair(cfg, folder)
    tested = changed(ours, "DATASETS.TEST", ("test",))  # on which ours tries the model first
    work = "from the config to the first step of R50-C4"
    start = compare(
        work,
        "`DefaultTrainer`",
        lambda: _clocked(Ours, tested, 0),
        lambda: _clocked(Stock, stock, 0),
    )
    short = ("SOLVER.MAX_ITER", 1, "SOLVER.STEPS", (), "INPUT.MIN_SIZE_TRAIN", (64,))
    trainers = [Ours(changed(ours, *short)), Stock(changed(stock, *short))]
    for trainer in trainers:
        trainer.resume_or_load(False)
        trainer.train()
    resumes = [partial(_resume, t) for t in trainers]
    return [start, compare("resuming R50-C4", "`DetectionCheckpointer`", *resumes, rounds=5)]


def _seconds_to_save(trainer_class: type, cfg: CfgNode) -> Timing:
    """The time from the end of each step to the start of the next, with a checkpoint between."""
    starts: list[float] = []
    ends: list[float] = []

    class Timed(trainer_class):  # type: ignore[misc, valid-type]
        def run_step(self) -> None:
            starts.append(time.perf_counter())
            for path in Path(cfg.OUTPUT_DIR).glob("model_0*"):  # so that the page cache is reused
                path.unlink()
            super().run_step()
            ends.append(time.perf_counter())

    Timed(cfg).train()
    return Timing([start - end for end, start in zip(ends[1:], starts[2:])])


def _saving(cfg: CfgNode, folder: Path) -> list[str]:
    options = ("SOLVER.CHECKPOINT_PERIOD", 1, "SOLVER.MAX_ITER", 13, "SOLVER.STEPS", ())
    options += ("INPUT.MIN_SIZE_TRAIN", (64,), "SOLVER.BASE_LR", 1e-6)
    ours, stock = map(_seconds_to_save, (Ours, Stock), _pair(changed(cfg, *options), folder))
    return row("saving R50-C4 in training", "`DefaultTrainer`", ours, stock)


def _predicting(cfg: CfgNode, folder: Path) -> list[str]:
    """Both load the model, and find and draw the objects of 12 images."""
    ours, stock = _pair(changed(cfg, "SOLVER.MAX_ITER", 1, "SOLVER.STEPS", ()), folder)
    trainer = Ours(ours)
    trainer.resume_or_load(False)
    trainer.train()
    stock.MODEL.WEIGHTS = f"{ours.OUTPUT_DIR}/model_final.pth"
    images = sorted(map(str, Path(cfg.DATASETS.VOC.ROOT).glob("JPEGImages/*")))[:12]

    def with_ours() -> None:
        with redirect_stdout(io.StringIO()):
            command(["predict", ours.OUTPUT_DIR, *images, "--output", str(folder / "drawn")])

    def with_stock() -> None:
        predictor = DefaultPredictor(stock)
        for path in images:
            image = read_image(path, "BGR")
            found = predictor(image)["instances"]
            canvas = Visualizer(image[..., ::-1])
            canvas.draw_instance_predictions(found[found.scores >= 0.5]).save(folder / "drawn.jpg")

    work = "`predict` on 12 images"
    return compare(work, "`DefaultPredictor`, `Visualizer`", with_ours, with_stock)


def rows(args: argparse.Namespace, folder: Path) -> list[list[str]]:
    voc = voc_recipe(args, (640,), rois=16)
    bccd = load_config("bccd_R_18_FPN.yaml")
    bccd.DATASETS.VOC.ROOT = data_folder(args, "bccd")
    bccd = changed(bccd, "MODEL.WEIGHTS", "", "MODEL.DEVICE", "cpu", "SOLVER.BASE_LR", 1e-6)
    return [
        *_start_and_resume(voc, folder / "full"),
        _saving(voc, folder / "saving"),
        _steps("a step of a thin R50-C4", changed(voc, *_THIN), folder / "thin", 40),
        _steps("the same with torch's BN", changed(voc, *_THIN, *_PLAIN), folder / "plain", 40),
        _steps("a step of `bccd_R_18_FPN.yaml`", bccd, folder / "bccd", 20),
        _predicting(bccd, folder / "predict"),
    ]
