"""SOLVER.EMA_DECAY."""

import pytest
import torch
from detectors import (
    FailAt,
    QuietTrainer,
    StockTrainer,
    losses,
    needs_fsdp,
    saved,
    tiny_config,
    train_with,
)
from detectron2.engine import CallbackHook, HookBase
from ranks import error_of, run_ranks
from reference import identical
from torch.testing import assert_close

from d2_syncbn import AverageWeights, DistributedPreciseBN
from d2_syncbn.data.precise_bn_data import precise_bn_config

OPTIONS = ("SOLVER.MAX_ITER", 4, "SOLVER.WARMUP_ITERS", 1, "SOLVER.CHECKPOINT_PERIOD", 2)
OPTIONS += ("DATASETS.TEST", ())
ON, NO_PASS = ("SOLVER.EMA_DECAY", 0.2), ("TEST.PRECISE_BN.ENABLED", False)


class Path(HookBase):
    """The trained parameters after each step."""

    def before_train(self):
        self.steps = []

    def after_step(self):
        model = getattr(self.trainer.model, "module", self.trainer.model)
        whole = {n: getattr(p, "full_tensor", p.detach)() for n, p in model.named_parameters()}
        self.steps.append({name: value.detach().clone() for name, value in whole.items()})


def average_of(steps):
    average = {name: value.double() for name, value in steps[0].items()}
    for decay, step in zip([2 / 11, 0.2, 0.2], steps[1:]):  # the first is still warming up
        average = {k: decay * value + (1 - decay) * step[k] for k, value in average.items()}
    return average


def check_average(state, steps):
    assert_close({name: state[name].double() for name in steps[0]}, average_of(steps), **CLOSE)
    assert not identical({name: state[name] for name in steps[0]}, steps[-1])


CLOSE = {"atol": 1e-6, "rtol": 1e-6}


def _run(rank, data, output, fail_at, *overrides):
    cfg, path = tiny_config(data, output, *OPTIONS, *overrides), Path()
    error_of(train_with, [path, FailAt(fail_at)], cfg)
    return path.steps


@pytest.mark.parametrize(
    "world, options",
    [
        (1, ()),
        (2, ("SOLVER.VIRTUAL_RANKS", 2)),
        pytest.param(2, ("SOLVER.PARALLEL", "FSDP"), marks=needs_fsdp),
    ],
)
@pytest.mark.slow
def test_the_checkpoint_has_the_average_and_training_is_unchanged(shapes, tmp_path, world, options):
    def run(name, fail_at, *overrides):
        arguments = shapes, tmp_path / name, fail_at, *options, *NO_PASS, *overrides
        return run_ranks(world, _run, *arguments)[0]

    plain = run("off", None)
    assert identical(run("on", 2, *ON), plain[:3])
    assert identical(run("on", None, *ON), plain[2:])
    check_average(saved(tmp_path / "on", "model_0000001.pth")["model"], plain[:2])
    on, off = saved(tmp_path / "on")["model"], saved(tmp_path / "off")["model"]
    check_average(on, plain)
    assert all(identical(on[name], off[name]) for name in on.keys() - plain[0].keys())


def test_precise_bn_and_the_evaluation_get_the_average(shapes, tmp_path):
    class Trainer(QuietTrainer):
        def test(self, cfg, model):
            self.scored = {name: value.clone() for name, value in model.state_dict().items()}

    cfg = tiny_config(shapes, tmp_path, *OPTIONS, *ON, "MODEL.ROI_HEADS.NAME", "Res5ROIHeads")
    trainer = train_with([path := Path()], cfg, Trainer)
    assert identical(trainer.scored, dict(saved(tmp_path)["model"]))
    loader, means = trainer.build_train_loader(precise_bn_config(cfg)), []
    for weights in (average_of(path.steps), path.steps[-1]):
        trainer.model.load_state_dict(weights, strict=False)
        loader.seek(0)
        DistributedPreciseBN(0, trainer.model, loader, 2).update_stats()
        means.append(trainer.model.backbone.res4[0].conv1.norm.running_mean.clone())
    precise = trainer.scored["backbone.res4.0.conv1.norm.running_mean"]
    assert torch.allclose(precise, means[0], atol=1e-4)
    assert not torch.allclose(precise, means[1], atol=1e-4)


def test_a_step_that_amp_skips_is_not_averaged(shapes, tmp_path):
    amp = ("SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", "float16")
    trainer = QuietTrainer(tiny_config(shapes, tmp_path, *OPTIONS, *ON, *NO_PASS, *amp))
    scaler = trainer._trainer.grad_scaler
    scaler.load_state_dict({**scaler.state_dict(), "scale": 4.0})
    parameter = next(trainer.model.parameters())
    parameter.register_hook(lambda gradient: gradient * (torch.inf if trainer.iter == 2 else 1))
    trainer.register_hooks([path := Path()])
    trainer.train()
    assert identical(path.steps[1], path.steps.pop(2))
    check_average(saved(tmp_path)["model"], path.steps)


def test_a_run_goes_on_from_the_trained_weights_when_the_key_is_turned_off(shapes, tmp_path):
    plain = _run(0, shapes, tmp_path / "off", None)
    _run(0, shapes, tmp_path / "on", 2, *ON)
    assert identical(_run(0, shapes, tmp_path / "on", None), plain[2:])


def test_in_a_stock_trainer(shapes, tmp_path):
    cfg, curves, starts = tiny_config(shapes, tmp_path, *OPTIONS, *NO_PASS), [], []
    for more in ([], [AverageWeights(0.2)]):
        torch.manual_seed(0)
        trainer = StockTrainer(cfg)
        trainer.register_hooks([path := Path(), CallbackHook(before_train=starts.append), *more])
        trainer.train()
        curves.append(losses(trainer))
    assert curves[0] == curves[1]
    assert len(starts) == 2
    check_average(saved(tmp_path)["model"], path.steps)


def test_a_finished_run_scores_its_file_when_the_key_is_turned_off(shapes, tmp_path):
    class Trainer(QuietTrainer):
        def test(self, cfg, model):
            self.scored = {name: value.clone() for name, value in model.state_dict().items()}

    train_with([], tiny_config(shapes, tmp_path, *OPTIONS, *ON), Trainer)
    trainer = train_with([], tiny_config(shapes, tmp_path, *OPTIONS), Trainer)
    assert identical(trainer.scored, dict(saved(tmp_path)["model"]))


def test_the_average_of_a_frozen_layer_goes_on(shapes, tmp_path):
    def freeze(trainer):
        trainer.model.backbone.stem.requires_grad_(trainer.iter < 1)

    cfg = tiny_config(shapes, tmp_path, *OPTIONS, *ON, *NO_PASS)
    train_with([path := Path(), CallbackHook(after_step=freeze)], cfg)
    check_average(saved(tmp_path)["model"], path.steps)


def test_bn_can_be_frozen_at_a_resume(shapes, tmp_path):
    resnet = ("MODEL.BACKBONE.NAME", "build_resnet_backbone", "SOLVER.BASE_LR", 0.002)
    before = _run(0, shapes, tmp_path, 2, *ON, *NO_PASS, *resnet)
    assert (
        len(_run(0, shapes, tmp_path, None, *ON, *NO_PASS, *resnet, "MODEL.BACKBONE.FREEZE_AT", 1))
        == 2
    )
    key = "backbone.stem.conv1.norm.weight"
    expected = average_of([{key: before[n][key]} for n in (0, 1, 1, 1)])[key]
    assert_close(saved(tmp_path)["model"][key].double(), expected, **CLOSE)
