"""TEST.VAL_LOSS."""

import re
import shutil
from functools import partial
from statistics import fmean

import pytest
import torch
import torch.distributed as dist
from commands import train_command
from detectors import (
    RETINANET_OPTIONS,
    FailAt,
    MetricsTrainer,
    QuietTrainer,
    StockTrainer,
    losses,
    metrics,
    needs_fsdp,
    register,
    rows,
    saved,
    tiny_config,
    train,
    train_with,
)
from detectron2.data import DatasetCatalog, DatasetMapper
from detectron2.data import transforms as T
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from ranks import error_of, run_ranks
from reference import bn_layers, identical
from torch import nn

from d2_syncbn import ValidationLoss

ON = ("TEST.VAL_LOSS", True)
RETINANET = (*RETINANET_OPTIONS, "TEST.EVAL_PERIOD", 1, "TEST.DETECTIONS_PER_IMAGE", 3)


def by_hand(cfg, state, data):
    """RetinaNet samples nothing. Each image gets a fresh model, for its loss normaliser."""
    mapper = DatasetMapper(cfg, True, augmentations=[T.ResizeShortestEdge(112, 1333)])
    totals = []
    for record in DatasetCatalog.get(register(data, "test")):
        model = QuietTrainer.build_model(cfg)
        model.load_state_dict(state)
        for layer in bn_layers(model).values():
            layer.eval()
        with EventStorage(), torch.no_grad():
            totals.append(sum(model([mapper(record)]).values()).item())
    return fmean(totals)


def _run(rank, data, output, *overrides):
    trainer = train(tiny_config(data, output, *RETINANET, *overrides))
    return losses(trainer, "val/total_loss") if ON[0] in overrides else None


@pytest.mark.parametrize(
    "world, options",
    [
        (2, ("SOLVER.VIRTUAL_RANKS", 2)),
        (3, ("SOLVER.IMS_PER_BATCH", 3)),
        pytest.param(2, ("SOLVER.PARALLEL", "FSDP"), marks=needs_fsdp),
    ],
)
@pytest.mark.slow
def test_it_is_the_mean_over_images_and_changes_nothing(shapes, tmp_path, world, options):
    logged = run_ranks(world, _run, shapes, tmp_path / "on", *options, *ON)
    run_ranks(world, _run, shapes, tmp_path / "off", *options)
    on, off = saved(tmp_path / "on"), saved(tmp_path / "off")
    assert identical(on["model"], off["model"])
    assert identical(*(file["trainer"]["d2_syncbn"]["ranks"] for file in (on, off)))
    expected = by_hand(tiny_config(shapes, "", *RETINANET), on["model"], shapes)
    assert logged == [[logged[0][0], pytest.approx(expected, rel=1e-5)]] * world


def with_dropout(cfg, share=0.9):
    model = QuietTrainer.build_model(cfg)
    model.roi_heads.res5.add_module("drop", nn.Dropout(share))
    return model


def _measured(rank, data, build):
    cfg = tiny_config(data, "")
    QuietTrainer.build_test_loader(cfg, "test")  # which registers the set
    torch.manual_seed(0)
    model = build(cfg)
    torch.manual_seed(rank)
    return ValidationLoss(cfg).measure(model, build)


def test_the_bits_depend_on_the_weights_alone_also_with_more_ranks_than_images(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "ImageSets/Main/test.txt").write_text("test_0000\ntest_0003\n")
    [alone] = run_ranks(1, _measured, data, partial(with_dropout, share=0.0))
    assert alone["val"].keys() > {"loss_cls", "loss_rpn_cls", "total_loss"}
    for world in (2, 3):
        assert identical(run_ranks(world, _measured, data, with_dropout), [alone] * world)


def _normalised(group, model, args, losses):
    """Divides by the mean number of objects over the ranks, as FCOS does."""
    count = torch.tensor(float(len(args[0][0]["instances"])))
    dist.all_reduce(count, group=group)
    assert group or (comm.get_rank(), comm.get_local_rank(), comm.get_world_size()) == (0, 0, 1)
    return {name: loss / (count / dist.get_world_size()) for name, loss in losses.items()}


def with_normaliser(cfg, group=None):
    model = QuietTrainer.build_model(cfg)
    model.register_forward_hook(partial(_normalised, group))
    return model


def test_a_models_own_collectives_see_a_world_of_one(shapes):
    alone = _measured(0, shapes, with_normaliser)
    assert not dist.is_initialized()
    assert alone != _measured(0, shapes, QuietTrainer.build_model)
    assert identical(run_ranks(2, _measured, shapes, with_normaliser), [alone] * 2)


def _with_a_stored_group(rank, data):
    return error_of(_measured, rank, data, partial(with_normaliser, group=dist.group.WORLD))


def test_a_collective_on_a_stored_group_is_refused(shapes):
    assert all("Pass group=None" in e for e in run_ranks(5, _with_a_stored_group, shapes))


def test_it_is_logged_once_across_a_failure_and_the_lowest_is_the_best(shapes, tmp_path):
    options = (*RETINANET, *ON, "SOLVER.MAX_ITER", 3, "TEST.BEST_METRIC", "val/total_loss")
    a, b = (tiny_config(shapes, tmp_path / name, *options) for name in "ab")
    expected = losses(train(a), "val/total_loss")
    assert "on purpose" in error_of(train_with, [FailAt(1)], b, MetricsTrainer)
    train(b, True, MetricsTrainer)
    logged = [row["val/total_loss"] for row in rows(tmp_path / "b") if "val/total_loss" in row]
    assert logged == expected
    assert len(set(expected)) == 3
    assert saved(tmp_path / "b", "model_best.pth")["iteration"] == expected.index(min(expected))


def test_in_a_stock_trainer_and_with_eval_only(shapes, tmp_path):
    cfg = tiny_config(shapes, tmp_path, *RETINANET)
    trainer = StockTrainer(cfg)
    trainer.register_hooks([ValidationLoss(cfg)])
    trainer.train()
    last = losses(trainer, "val/total_loss")[-1]
    assert last == pytest.approx(by_hand(cfg, saved(tmp_path)["model"], shapes), rel=1e-5)
    options = (*RETINANET, *ON, "MODEL.WEIGHTS", tmp_path / "model_final.pth")
    command = train_command(shapes, tmp_path / "eval", *options, flags=["--eval-only"]).finish()
    assert metrics(tmp_path / "eval")["val/total_loss"] == last
    assert f"val/total_loss: {last:.4f}" in command.output


def test_a_test_set_without_labels_is_refused_before_training(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data", ignore=shutil.ignore_patterns("test_*.xml"))
    error = error_of(QuietTrainer, tiny_config(data, tmp_path, *ON))
    assert error.startswith("InputError: TEST.VAL_LOSS needs test images with labels")


def test_the_command_needs_the_key_for_that_metric_and_prints_only_true_values(shapes, tmp_path):
    options = ("TEST.BEST_METRIC", "val/total_loss", "TEST.EVAL_PERIOD", 1)
    refused = train_command(shapes, tmp_path, *options, ranks=1).finish(1)
    assert "only with TEST.VAL_LOSS" in refused.last_line
    assert not list(tmp_path.iterdir())
    output = train_command(shapes, tmp_path, *options, *ON, ranks=1).finish().output
    logged = [f"{row['val/total_loss']:.4f}" for row in rows(tmp_path) if "val/total_loss" in row]
    assert re.findall(r"val/total_loss: ([\d.]+)", output) == logged
    assert len(logged) == 2
