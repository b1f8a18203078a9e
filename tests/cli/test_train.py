import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from commands import Command, train_command
from detectors import ROOT, load_config, metrics, needs_fsdp, saved, tiny_config
from detectron2.config import instantiate
from detectron2.engine import CallbackHook
from detectron2.evaluation import DatasetEvaluators, PascalVOCDetectionEvaluator
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.roi_heads import Res5ROIHeads
from detectron2.utils.events import EventStorage
from ranks import error_of, run_ranks
from reference import identical

from d2_syncbn import SyncBatchNorm, SyncBNTrainer, build_train_loader
from d2_syncbn.recipe.files import load_recipe


def detections(folder):
    return {path.name: path.read_text() for path in folder.glob("inference/*/comp4_*.txt")}


@pytest.mark.parametrize(
    "overrides",
    [(), ("MODEL.RESNETS.NORM", "BN", "TEST.PRECISE_BN.ENABLED", False)],
    ids=["precise-bn", "local-running-averages"],
)
def test_eval_only_gives_the_runs_own_detections(shapes, tmp_path, overrides):
    train_command(shapes, tmp_path / "run", *overrides).finish()
    weights = ("MODEL.WEIGHTS", tmp_path / "run/model_final.pth")
    train_command(shapes, tmp_path, *overrides, *weights, flags=["--eval-only"]).finish()
    assert detections(tmp_path) == detections(tmp_path / "run")
    assert any(detections(tmp_path).values())


@pytest.mark.parametrize("suffix, differs", [("_stock", True), ("", False)])
@pytest.mark.slow
def test_the_reports_command_on_the_built_in_names(shapes, tmp_path, suffix, differs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (tmp_path / "VOC2007").symlink_to(_as_voc(shapes, tmp_path / "data"))
    (tmp_path / "VOC2012").symlink_to(tmp_path / "data")
    command = [sys.executable, "tools/train_net.py", "--num-gpus", "2", "--config-file"]
    command += [f"configs/pascal_voc_R_50_C4_24k{suffix}.yaml", "OUTPUT_DIR", str(tmp_path)]
    command += ["MODEL.WEIGHTS", "", *_SMALL.split()]
    env = {**os.environ, "DETECTRON2_DATASETS": str(tmp_path)}
    subprocess.run(command, cwd=ROOT, env=env, check=True, timeout=240)
    logged = metrics(tmp_path)
    assert (logged["bn_audit/differing_layers"] > 0) == differs
    assert "bbox/AP50" in logged
    assert "bn_audit/var_spread" in EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"]
    assert differs != load_config(str(tmp_path / "config.yaml"), []).MODEL.SYNC_BN.ENABLED


_SMALL = """SEED 0 SOLVER.MAX_ITER 1 MODEL.DEVICE cpu SOLVER.IMS_PER_BATCH 4
TEST.PRECISE_BN.NUM_ITER 3 DATALOADER.NUM_WORKERS 1
INPUT.MIN_SIZE_TRAIN (64,96) INPUT.MIN_SIZE_TEST 64 MODEL.RESNETS.RES2_OUT_CHANNELS 16
MODEL.RESNETS.WIDTH_PER_GROUP 2 MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 8"""


def _as_voc(source, target):
    for path in (shutil.copytree(source, target) / "Annotations").iterdir():
        text = path.read_text().replace("disc", "cat").replace("square", "dog")
        path.write_text(text.replace("triangle", "bird"))
    return target


def test_every_problem_of_a_config_gets_its_line(shapes, tmp_path):
    problems = {
        ("SOLVER.IMS_PER_BATCH", 3): "such as 2 or 4",
        ("TEST.PRECISE_BN.NAME", "Precise"): "DistributedPreciseBN, PreciseBN",
        ("MODEL.SYNC_BN.GROUP", "Rack"): "Contiguous, Node, World",
        ("DATALOADER.SAMPLER_TRAIN", "Padded"): "PaddedTrainingSampler, TrainingSampler",
        ("MODEL.WEIGHTS", "nowhere.pth"): "not a file",
        ("DATASETS.TEST", ("cityscapes_fine_instance_seg_val",)): "DETECTRON2_DATASETS",
        ("MODEL.ROI_HEADS.NUM_CLASSES", 20): "Set it to 3",
    }
    output = train_command(shapes, tmp_path, *itertools.chain(*problems)).finish(1).output
    lines = output.partition("The run cannot start:\n")[2].splitlines()
    assert len(lines) == len(problems)
    assert "Model:" not in output
    assert "Traceback" not in output
    assert all(any(way_out in line for line in lines) for way_out in problems.values())


@pytest.mark.parametrize(
    "words, cause",
    [
        (
            ("--config-file", "pascal_voc_R_50_C4_24k.yaml", "--num-gpus", 999),
            "GPU|--num-ranks 999",
        ),
        (("--config-file", "nowhere.yaml"), "pascal_voc_R_50_C4_24k.yaml"),
        (("--config-file", "bccd_R_18_FPN.yaml", "SOLVER.LR", 1), "SOLVER.LR"),
        (("--config-file", "bccd_R_18_FPN.yaml", "SEED", 1, "--resume"), "flags first"),
        (("--config-file", "bccd_R_18_FPN.yaml", "--num-machines", 2), "--dist-url"),
    ],
)
def test_a_bad_command_line_gets_one_line(words, cause):
    [line] = Command("train", *words).finish(1).output.splitlines()
    assert any(text in line for text in cause.split("|"))


@pytest.mark.parametrize("name", ["pascal_voc_R_50_C4_24k", "coco_R_50_C4_2x"])
def test_the_recipes_build(name):
    plain, moco = (load_config(f"{name}{s}.yaml", ["MODEL.DEVICE", "cpu"]) for s in ("", "_moco"))
    assert (plain.INPUT.FORMAT, moco.INPUT.FORMAT) == ("BGR", "RGB")
    model = SyncBNTrainer.build_model(moco)
    assert model.roi_heads.res5.norm.weighting == "ranks"
    assert model.roi_heads.mask_on == ("coco" in name)


def _own_heads(rank, data):
    @ROI_HEADS_REGISTRY.register()
    class Res5ROIHeadsExtraNorm(Res5ROIHeads):
        pass

    return type(SyncBNTrainer.build_model(tiny_config(data, "")).roi_heads) is Res5ROIHeadsExtraNorm


def test_a_users_own_extra_norm_heads_are_kept(shapes):
    assert run_ranks(1, _own_heads, shapes) == [True]


def test_the_lazy_recipe_is_the_yaml_recipe(shapes):
    lazy = load_config("pascal_voc_R_50_C4_24k.py", ["train.device=cpu"])
    yaml = load_config("pascal_voc_R_50_C4_24k.yaml", ["MODEL.DEVICE", "cpu"])
    lazy.model.roi_heads.batch_size_per_image = yaml.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE = 4
    first, second = SyncBNTrainer.build_model(lazy), SyncBNTrainer.build_model(yaml)
    first.load_state_dict(second.state_dict())
    batch, outputs = next(build_train_loader(tiny_config(shapes, "")))[:1], []
    for model in (first, second):
        torch.manual_seed(0)
        with torch.no_grad(), EventStorage():
            outputs.append((model(batch), model.proposal_generator.post_nms_topk))
    assert identical(*outputs)
    scheduler = SyncBNTrainer.build_lr_scheduler(yaml, SyncBNTrainer.build_optimizer(yaml, second))
    for where in (0, 0.002, 0.5, 0.8, 0.95):
        assert instantiate(lazy.lr_multiplier)(where) == pytest.approx(scheduler._multiplier(where))


LAZY = """
from detectron2.config import LazyCall as L, LazyConfig
from detectron2.modeling.backbone.resnet import BasicBlock, ResNet
from d2_syncbn import register_voc
from detectron2.data import DatasetCatalog

if "train" not in DatasetCatalog:
    register_voc("train", {data!r}, "trainval")
    register_voc("test", {data!r}, "test")
recipe = LazyConfig.load({recipe!r})
model, dataloader, train = recipe.model, recipe.dataloader, recipe.train
optimizer, lr_multiplier = recipe.optimizer, recipe.lr_multiplier
model.backbone.stem.out_channels = 4
model.backbone.stages = [
    L(ResNet.make_stage)(
        block_class=BasicBlock, num_blocks=1, in_channels=c, out_channels=2 * c,
        stride=1 + (c > 4), norm="naiveSyncBN",
    )
    for c in (4, 8, 16)
]
model.proposal_generator.head.in_channels = 32
model.proposal_generator.post_nms_topk = (50, 10)
model.roi_heads.res5.update(in_channels=32, bottleneck_channels=8, out_channels=64)
model.roi_heads.update(num_classes=3, batch_size_per_image=8)
dataloader.train.update(total_batch_size=4, num_workers=0)
dataloader.train.dataset.names, dataloader.test.dataset.names = "train", "test"
dataloader.train.mapper.augmentations[0].short_edge_length = [64, 80]
dataloader.test.mapper.augmentations[0].short_edge_length = 64
train.update(device="cpu", init_checkpoint="", max_iter=3, seed=0)
train.checkpointer.update(period=1, max_to_keep=2)
train.precise_bn.num_iter = 2
dataloader.evaluator.output_dir = "${{train.output_dir}}/inference/test"
"""


@pytest.fixture
def lazy(shapes, tmp_path):
    recipe = str(ROOT / "configs/pascal_voc_R_50_C4_24k.py")
    (tmp_path / "tiny.py").write_text(LAZY.format(data=str(shapes), recipe=recipe))
    return tmp_path / "tiny.py"


@pytest.mark.parametrize("mode", ["DDP", pytest.param("FSDP", marks=needs_fsdp)])
@pytest.mark.slow
def test_a_lazy_config_trains_resumes_and_evaluates(lazy, tmp_path, mode):

    def run(*flags):
        options = (f"train.output_dir={tmp_path}", f"train.parallel={mode}")
        config = ("--config-file", lazy, "--num-gpus", 2)
        return Command("train", *config, *flags, *options).finish().output

    assert "BN audit: 0 of 21" in run()
    expected = saved(tmp_path)
    assert not (tmp_path / "model_0000000.pth").exists()
    for name in ("model_final.pth", "model_0000002.pth"):
        (tmp_path / name).unlink()
    assert "from iteration 2" in run("--resume")
    assert identical(saved(tmp_path), expected)
    run("--resume", "--eval-only")
    assert detections(tmp_path / "eval_1") == detections(tmp_path)
    assert any(detections(tmp_path).values())
    assert metrics(tmp_path / "eval_1")["bbox/AP50"] == metrics(tmp_path)["bbox/AP50"]


def _first_batches(rank, path):
    recipe, batches = load_recipe(str(path)), []
    for values in ({}, {}, {"train.seed": 4}):
        own = {"train.seed": 3, "train.output_dir": "", "dataloader.train.seed": None} | values
        loader = SyncBNTrainer(recipe.with_values(own).cfg).data_loader
        batches.append([sample["image"].sum().item() for sample in next(loader)])
    return batches


def test_a_lazy_loader_without_a_seed_follows_the_runs(lazy):
    [(first, again, other)] = run_ranks(1, _first_batches, lazy)
    assert first == again != other


def _subclass(rank, path):
    seeds = []

    class Trainer(SyncBNTrainer):
        @classmethod
        def build_model(cls, cfg):
            return instantiate(cfg.model)

        @classmethod
        def build_evaluator(cls, cfg, name):
            return DatasetEvaluators([PascalVOCDetectionEvaluator("train")])

        @classmethod
        def build_train_loader(cls, cfg):
            seeds.append(cfg.train.seed)
            return instantiate(cfg.dataloader.train)

    cfg = load_config(path, [f"train.output_dir={path}.run", "train.holdout=0.4"])
    cfg.dataloader.test.dataset.names = "train"
    trainer = Trainer(cfg)
    error = error_of(trainer.test, trainer.cfg, trainer.model)
    return type(trainer.model.backbone.stem.conv1.norm), seeds, error


def test_a_subclasss_model_loader_and_evaluator_serve_a_lazy_config(lazy):
    [(norm, seeds, error)] = run_ranks(1, _subclass, str(lazy))
    assert norm is SyncBatchNorm
    assert len(set(seeds)) == 2
    assert "against the entire split" in error


def _signalled(argv):
    cfg = load_config(argv[0], [f"train.output_dir={argv[1]}", "train.checkpointer.period=9"])
    cfg.train.checkpointer.file_prefix = "mine"
    trainer = SyncBNTrainer(cfg)
    trainer.register_hooks([CallbackHook(after_step=lambda _: signal.raise_signal(signal.SIGTERM))])
    trainer.train()


def test_a_checkpoint_on_a_signal_has_the_file_prefix(lazy, tmp_path):
    Command(lazy, tmp_path, entry=_signalled).finish(75)
    assert [path.name for path in tmp_path.glob("*.pth")] == ["mine_0000000.pth"]


@pytest.mark.slow
def test_a_lazy_config_on_virtual_ranks_and_its_recalibration(lazy, tmp_path):
    options = ["train.virtual_ranks=4", "train.sync_group.group_size=2", "train.max_iter=1"]
    options += ["dataloader.evaluator=null"]
    for ranks in (1, 3):
        folder, config = tmp_path / str(ranks), ("--config-file", lazy)
        config += ("--num-gpus", ranks)
        Command("train", *config, *options, f"train.output_dir={folder}").finish()
        files = ("--checkpoint", folder / "model_final.pth", "--output", folder / "new.pth")
        Command("recalibrate", *config, *files, "--exact", *options).finish()
    one, three = ([saved(tmp_path / n, f) for f in ("model_final.pth", "new.pth")] for n in "13")
    assert identical(one, three)
    assert not identical(one[0]["model"], one[1]["model"])


@pytest.mark.parametrize(
    "word, cause",
    [
        ("train.max_iter=0", "train.max_iter is 0"),
        ("dataloader.train.total_batch_size=3", "dataloader.train.total_batch_size is 3"),
        ("model.roi_heads.num_classes=5", "Set it to 3"),
        ("model.backbone.stem.norm=Batch", "model.backbone.stem.norm is 'Batch'"),
    ],
)
def test_a_lazy_config_gets_the_same_checks(lazy, tmp_path, word, cause):
    config = ("--config-file", lazy, "--num-gpus", 2)
    command = Command("train", *config, f"train.output_dir={tmp_path}", word).finish(1)
    assert cause in command.last_line
    assert "Traceback" not in command.output
