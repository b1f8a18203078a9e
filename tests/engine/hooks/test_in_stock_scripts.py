"""Our hook in detectron2's own trainers, which must notice nothing but the statistics."""

import re
import shutil
import subprocess
import sys
from textwrap import dedent

import numpy as np
import pytest
import torch
from detectors import ROOT, QuietTrainer, TrainerWithOurHook, losses, saved, tiny_config
from detectron2.checkpoint import DetectionCheckpointer, PeriodicCheckpointer
from detectron2.config import LazyCall as L
from detectron2.config import instantiate
from detectron2.data import (
    DatasetCatalog,
    DatasetMapper,
    MetadataCatalog,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.data.datasets import register_pascal_voc
from detectron2.engine import DefaultTrainer, SimpleTrainer, hooks
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage
from omegaconf import OmegaConf
from ranks import error_of, run_ranks
from reference import identical, pooled, record_inputs, statistics, worst_error
from torch import nn

from d2_syncbn import DistributedPreciseBN, add_syncbn_config
from d2_syncbn.compat import local_group_of

CLASSES = ("disc", "square", "triangle")


def stock_config(data, output, *overrides):
    """A config whose data set detectron2's own reader loads. Only ranks call this."""
    if "stock_voc" not in DatasetCatalog:
        vars(np).setdefault("str", str)  # as users of detectron2 0.6 must, with a new NumPy
        register_pascal_voc("stock_voc", str(data), "trainval", 2007, CLASSES)
    options = ("DATASETS.TRAIN", ("stock_voc",), "DATASETS.TEST", (), "DATASETS.VOC.ROOT", "")
    options += ("DATALOADER.SAMPLER_TRAIN", "TrainingSampler")
    cfg = tiny_config(data, output, *options, *overrides)
    add_syncbn_config(cfg)
    return cfg


class WithoutHook(DefaultTrainer):
    def build_writers(self):
        return []

    def build_hooks(self):
        return [hook for hook in super().build_hooks() if not isinstance(hook, hooks.PreciseBN)]


def _stock_training(rank, trainer_class, data, output):
    options = ("MODEL.DEVICE", "cuda", "SOLVER.MAX_ITER", 4, "TEST.EVAL_PERIOD", 2)
    output.mkdir(exist_ok=True)
    seed_all_rng(rank)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with local_group_of(torch.distributed.group.WORLD):
        trainer = trainer_class(stock_config(data, output, *options))
        trainer.train()
    state = {key: value.cpu() for key, value in trainer.model.state_dict().items()}
    return {
        "losses": losses(trainer) if rank == 0 else None,
        "statistics": {key: value for key, value in state.items() if "running_" in key},
        "weights": {key: value for key, value in state.items() if "running_" not in key},
    }


@pytest.mark.gpu
@pytest.mark.two_gpus
@pytest.mark.simulated  # whose kernels repeat
def test_a_default_trainer_on_two_ranks_differs_only_in_its_statistics(shapes, tmp_path):
    plain = run_ranks(2, _stock_training, WithoutHook, shapes, tmp_path / "a", device="cuda")
    hooked = run_ranks(
        2, _stock_training, TrainerWithOurHook, shapes, tmp_path / "b", device="cuda"
    )
    assert len(plain[0]["losses"]) == 4
    for without, with_hook in zip(plain, hooked):
        assert identical(with_hook["losses"], without["losses"])
        assert identical(with_hook["weights"], without["weights"])
        assert not identical(with_hook["statistics"], without["statistics"])
        assert identical(with_hook["statistics"], hooked[0]["statistics"])


def _catalog_around_training(rank, data, output, num_iter):
    cfg = stock_config(data, output, "TEST.PRECISE_BN.NUM_ITER", num_iter)
    entry, metadata = DatasetCatalog["stock_voc"], MetadataCatalog.get("stock_voc").as_dict()
    trainer, ids = TrainerWithOurHook(cfg), []
    trainer.train()
    trainer.model.register_forward_pre_hook(lambda _, x: ids.extend(s["image_id"] for s in x[0]))
    [hook] = [hook for hook in trainer._hooks if isinstance(hook, DistributedPreciseBN)]
    hook.update_stats()
    assert DatasetCatalog["stock_voc"] is entry
    assert MetadataCatalog.get("stock_voc").as_dict() == metadata
    return len(ids)


@pytest.mark.parametrize("num_iter, images", [(2, 8), (-1, 15)])
def test_the_trainers_data_set_stays_its_own(shapes, tmp_path, num_iter, images):
    """Our reader would drop the repeated ids, and refuse the flag."""
    data = shutil.copytree(shapes, tmp_path / "data")
    split = data / "ImageSets/Main/trainval.txt"
    ids = split.read_text().split()
    split.write_text("\n".join(ids + ids[:5]))
    labels = data / f"Annotations/{ids[0]}.xml"
    labels.write_text(re.sub(r"<difficult>\d", "<difficult>None", labels.read_text()))
    assert run_ranks(1, _catalog_around_training, data, tmp_path, num_iter) == [images]


class ByHand(nn.BatchNorm2d):
    def forward(self, x):
        self.running_var.mul_(0.9)
        return x


def _refusal(rank, data, output):
    trainer = TrainerWithOurHook(stock_config(data, output))
    trainer.model.backbone.stem.conv1.norm = ByHand(8)
    return error_of(trainer.train), trainer.storage.histories().keys() & {"total_loss"}


def test_a_layer_that_we_cannot_measure_is_refused_before_the_first_step(shapes, tmp_path):
    [(error, logged)] = run_ranks(1, _refusal, shapes, tmp_path)
    assert "backbone.stem.conv1.norm (ByHand)" in error
    assert not logged


def added_lines(script):
    """The lines that the manual adds to one of detectron2's scripts, for each place."""
    page = (ROOT / "docs/your-trainer.md").read_text()
    [diff] = [text for text in re.findall(r"```diff\n(.*?)```", page, re.S) if script in text]
    return [
        "\n".join(line[1:] for line in run.splitlines())
        for run in re.findall(r"(?m)(?:^\+.*\n)+", diff)
    ]


def _plain_loop(rank, data, output):
    """A loop like that of plain_train_net.py, with the manual's lines at their places."""
    imports, building, updating = map(dedent, added_lines("plain_train_net.py"))
    cfg = stock_config(data, output)
    model = build_model(cfg)
    names = {"cfg": cfg, "model": model, "max_iter": 2}
    exec(f"{imports}\n{building}", names)
    optimizer = build_optimizer(cfg, model)
    saver = PeriodicCheckpointer(DetectionCheckpointer(model, output, save_to_disk=not rank), 9, 2)
    seen = record_inputs(model)
    with EventStorage():
        for batch, iteration in zip(build_detection_train_loader(cfg), range(2)):
            sum(model(batch).values()).backward()
            optimizer.step()
            seen.clear()
            exec(updating, names | {"iteration": iteration})
            saver.step(iteration)
    return dict(seen)


def _lazy_loop(rank, data, output):
    """A trainer like that of lazyconfig_train_net.py."""
    imports, entry = map(dedent, added_lines("lazyconfig_train_net.py"))
    stock = stock_config(data, output)
    loader = L(build_detection_train_loader)(
        dataset=L(get_detection_dataset_dicts)(names="stock_voc"),
        mapper=L(DatasetMapper)(is_train=True, augmentations=[], image_format="BGR"),
        total_batch_size=2,
    )
    fields = {"dataloader": {"train": loader}, "train": {"eval_period": 0}}
    cfg = OmegaConf.create(fields, flags={"allow_objects": True})
    model = build_model(stock)
    names = {"cfg": cfg, "model": model, "instantiate": instantiate}
    exec(f"{imports}\nlisted = [{entry.replace('200', '2')}]", names)
    trainer = SimpleTrainer(model, instantiate(loader), build_optimizer(stock, model))
    saver = hooks.PeriodicCheckpointer(
        DetectionCheckpointer(model, output, save_to_disk=not rank), 9
    )
    trainer.register_hooks([*names["listed"], saver])
    seen = record_inputs(model)
    trainer.train(0, 1)
    return {name: inputs[1:] for name, inputs in seen.items()}


@pytest.mark.parametrize("loop", [_plain_loop, _lazy_loop])
def test_the_manuals_lines_for_detectron2s_other_scripts(shapes, tmp_path, loop):
    expected = pooled(run_ranks(2, loop, shapes, str(tmp_path)))
    cfg = tiny_config(shapes, "")
    add_syncbn_config(cfg)
    model = build_model(cfg)
    model.load_state_dict(saved(tmp_path)["model"])
    assert worst_error(statistics(model), expected) < 1e-5


def test_importing_the_hook_loads_little_of_the_package():
    code = """
import sys
from d2_syncbn import build_precise_bn_hook
for name, module in list(sys.modules.items()):
    if name.startswith("d2_syncbn") and "__file__" in vars(module):
        print(name, len(open(module.__file__).readlines()))"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    lines = {name: int(count) for name, count in map(str.split, printed.splitlines())}
    assert sum(lines.values()) <= 5000
    assert [name for name in lines if re.search(r"\.(coco|voc|recipe|memory)\b", name)] == []


def _year(rank, data, output):
    stock_config(data, output)
    QuietTrainer(tiny_config(data, output, "DATASETS.TRAIN", ("stock_voc",)))
    return MetadataCatalog.get("stock_voc").year


def test_our_trainer_leaves_a_registered_sets_year_on_every_rank(shapes, tmp_path):
    assert run_ranks(2, _year, shapes, tmp_path) == [2007, 2007]


UNCHANGED_SCRIPT = """
import torch
from detectron2.engine import SimpleTrainer, hooks

class Model(torch.nn.BatchNorm1d):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}

model = Model(1)
data = [torch.tensor([[0.0], [2.0]]), torch.tensor([[4.0], [6.0]])] * 9
trainer = SimpleTrainer(model, data, torch.optim.SGD(model.parameters(), 0.1))
trainer.register_hooks([hooks.PreciseBN(0, model, data, 2)])
trainer.train(0, 2)
print("statistics", model.running_mean.item(), model.running_var.item())
"""


def under_run(*flags, script=UNCHANGED_SCRIPT):
    words = [sys.executable, "-m", "d2_syncbn", "run", "--num-ranks", "1", "--precise-bn", *flags]
    result = subprocess.run([*words, "--", sys.executable, "-c", script], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return (result.stdout + result.stderr).decode()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [(), ("--seed", "0")])
@pytest.mark.parametrize("deterministic", [(), ("--deterministic",)])
@pytest.mark.parametrize("steps", [(), ("--steps", "3")])
def test_precise_bn_works_with_all_other_flags_of_run(seed, deterministic, steps):
    output = under_run(*seed, *deterministic, *steps)
    assert "statistics 3.0 5.0" in output
    assert "had no effect" not in output


def test_run_says_so_if_precise_bn_never_met_the_hook():
    assert "--precise-bn had no effect" in under_run(script="pass")
