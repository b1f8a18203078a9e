"""Real detectron2 detectors that are small enough to train in a test."""

import json
import logging
import uuid
from pathlib import Path

import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultTrainer, HookBase, hooks
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ResNet
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.backbone.resnet import BasicStem, BottleneckBlock
from detectron2.utils.events import JSONWriter

from d2_syncbn import SyncBNTrainer, build_precise_bn_hook, register_voc
from d2_syncbn.compat import fully_shard
from d2_syncbn.core.errors import problems_of
from d2_syncbn.data.checks import DataCheck
from d2_syncbn.recipe import recipe_of
from d2_syncbn.recipe.files import load_recipe

ROOT = Path(__file__).parents[1]
needs_fsdp = pytest.mark.skipif(
    bool(problems_of([fully_shard])), reason="this torch is too old for FSDP"
)


@BACKBONE_REGISTRY.register()
def tiny_resnet(cfg, input_shape):
    """One block a stage."""
    norm = cfg.MODEL.RESNETS.NORM
    stages = [
        [BottleneckBlock(c, 2 * c, bottleneck_channels=8, stride=1 + (c > 8), norm=norm)]
        for c in (8, 16, 32, 64)
    ]
    return ResNet(BasicStem(3, 8, norm), stages, out_features=cfg.MODEL.RESNETS.OUT_FEATURES)


@BACKBONE_REGISTRY.register()
def tiny_fpn(cfg, input_shape):
    fpn = cfg.MODEL.FPN
    return FPN(tiny_resnet(cfg, input_shape), fpn.IN_FEATURES, 16, fpn.NORM, LastLevelMaxPool())


def load_config(name, overrides=()):
    return load_recipe(name, overrides).cfg


def _words(options):
    return [word for option in options.items() for word in option]


def tiny_options(data, output):
    """Overrides for demo_R_50_C4_narrow.yaml."""
    return _words(
        {
            "OUTPUT_DIR": str(output),
            "DATASETS.VOC.ROOT": str(data),
            "DATASETS.TRAIN": ("trainval",),
            "DATASETS.TEST": ("test",),
            "MODEL.BACKBONE.NAME": "tiny_resnet",
            "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
            "MODEL.RESNETS.WIDTH_PER_GROUP": 2,
            "MODEL.ROI_HEADS.NUM_CLASSES": 3,
            "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
            "MODEL.RPN.POST_NMS_TOPK_TEST": 10,
            "INPUT.MIN_SIZE_TRAIN": (64, 80, 96),
            "SOLVER.MAX_ITER": 2,
            "TEST.PRECISE_BN.NUM_ITER": 2,
        }
    )


FPN_OPTIONS = _words(
    {
        "MODEL.BACKBONE.NAME": "tiny_fpn",
        "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
        "MODEL.FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
        "MODEL.ANCHOR_GENERATOR.SIZES": [[32]],
        "MODEL.RPN.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"],
        "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
        "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3", "p4", "p5"],
        "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
        "MODEL.ROI_BOX_HEAD.NUM_FC": 1,
        "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    }
)
MASK_OPTIONS = _words(
    {
        "MODEL.MASK_ON": True,
        "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
        "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": 6,
        "DATASETS.TRAIN": ("masks",),
        "DATASETS.TEST": (),
    }
)
RETINANET_OPTIONS = FPN_OPTIONS + _words(
    {
        "MODEL.META_ARCHITECTURE": "RetinaNet",
        "MODEL.RETINANET.IN_FEATURES": ["p3", "p4", "p5"],
        "MODEL.FPN.IN_FEATURES": ["res3", "res4", "res5"],
        "MODEL.RETINANET.NUM_CLASSES": 3,
        "MODEL.RETINANET.NUM_CONVS": 1,
    }
)


def tiny_config(data, output, *overrides):
    cfg = load_config("demo_R_50_C4_narrow.yaml", [*tiny_options(data, output), *overrides])
    if cfg.DATASETS.TRAIN == ("masks",) and "masks" not in DatasetCatalog:
        _register_masks(data)
    return cfg


def _register_masks(data):
    name = register(data, "trainval")
    dicts = DatasetCatalog.get(name)
    for obj in (obj for record in dicts for obj in record["annotations"]):
        x0, y0, x1, y1 = obj["bbox"]
        obj["segmentation"] = [[x0, y1, x1, y1, (x0 + x1) / 2, y0]]
    DatasetCatalog.register("masks", lambda: dicts)
    MetadataCatalog.get("masks").thing_classes = MetadataCatalog.get(name).thing_classes


def register(root, split, year=2012, class_names=None):
    name = uuid.uuid4().hex
    register_voc(name, root, split, year, class_names)
    return name


def data_problems(cfg):
    recipe = recipe_of(cfg)
    check = DataCheck(recipe.datasets(), recipe.needs(), ("train", "test"))
    return "\n".join(problems_of(check.checks()))


class QuietTrainer(SyncBNTrainer):
    def build_writers(self):
        return []  # TensorBoard takes seconds to import


def train(cfg, resume=False, trainer_class=QuietTrainer):
    logging.getLogger("detectron2").addHandler(logging.NullHandler())
    trainer = trainer_class(cfg)
    trainer.resume_or_load(resume)
    trainer.train()
    return trainer


def losses(trainer, name="total_loss"):
    return [value for value, _ in trainer.storage.history(name).values()]


def saved(folder, name="model_final.pth"):
    return torch.load(Path(folder, name), weights_only=True)


def metrics(folder):
    return {key: value for row in rows(folder) for key, value in row.items()}


class StockTrainer(DefaultTrainer):
    """detectron2's trainer on our model and data, so that it takes the same steps as ours."""

    build_model = SyncBNTrainer.build_model
    build_train_loader = SyncBNTrainer.build_train_loader
    build_test_loader = SyncBNTrainer.build_test_loader
    build_evaluator = SyncBNTrainer.build_evaluator

    def build_writers(self):
        return []


class TrainerWithOurHook(DefaultTrainer):
    """The README's trainer."""

    def build_writers(self):
        return []

    def build_hooks(self):
        ours = build_precise_bn_hook(self.cfg, self.model)
        return [ours if isinstance(h, hooks.PreciseBN) else h for h in super().build_hooks()]


class MetricsTrainer(SyncBNTrainer):
    def build_writers(self):
        return [JSONWriter(f"{self.settings.output_dir}/metrics.json")]


def train_with(hooks, cfg, trainer_class=QuietTrainer):
    """Resume if the folder has a checkpoint, with ``hooks`` after the trainer's own."""
    trainer = trainer_class(cfg)
    trainer.register_hooks(hooks)
    trainer.resume_or_load()
    trainer.train()
    return trainer


def rows(folder, name="metrics.json"):
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


class FailAt(HookBase):
    """Ends the run with an error among that iteration's hooks."""

    def __init__(self, iteration):
        self.iteration = iteration

    def after_step(self):
        assert self.trainer.iter != self.iteration, "failed on purpose"
