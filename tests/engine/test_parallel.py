import shutil

import pytest
import torch
from detectors import (
    FPN_OPTIONS,
    MASK_OPTIONS,
    QuietTrainer,
    losses,
    needs_fsdp,
    saved,
    tiny_config,
    train,
)
from detectron2.data import build_detection_test_loader
from detectron2.evaluation import DatasetEvaluator
from ranks import error_of, run_ranks
from reference import identical, statistics, worst_error
from torch.testing import assert_close

from d2_syncbn import SyncBatchNorm, build_precise_bn_hook

FSDP = ("SOLVER.PARALLEL", "FSDP")
INVARIANT = ("SOLVER.RANK_INVARIANT", True)


def _run(rank, data, output, *overrides):
    trainer = train(tiny_config(data, output, *overrides), resume=True)
    return losses(trainer), repr(trainer._last_eval_results)


def run(world, data, output, *overrides):
    curve, results = run_ranks(world, _run, data, output, *overrides)[0]
    return curve, saved(output), results


FIVE_STEPS = ("SOLVER.MAX_ITER", 5, "SOLVER.CHECKPOINT_PERIOD", 3, "MODEL.RESNETS.NORM", "SyncBN")


@pytest.fixture(scope="module")
def ddp(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    return folder, run(2, shapes, folder, *FIVE_STEPS)


@needs_fsdp
def test_fsdp_equals_ddp_and_each_resumes_the_other(shapes, ddp, tmp_path):
    """5 test images on 2 ranks, so evaluation is uneven too."""
    ddp_folder, expected = ddp
    assert identical(run(2, shapes, tmp_path, *FIVE_STEPS, *FSDP), expected)
    for source, mode in ((ddp_folder, "FSDP"), (tmp_path, "DDP")):
        (tmp_path / mode).mkdir()
        shutil.copy(source / "model_0000002.pth", tmp_path / mode)
        curve, checkpoint, _ = run(2, shapes, tmp_path / mode, *FIVE_STEPS, "SOLVER.PARALLEL", mode)
        assert curve == expected[0][3:] and identical(checkpoint, expected[1])


class SummingTrainer(QuietTrainer):
    """FSDP with a typical fault: the ranks' gradients are added, not averaged."""

    def __init__(self, cfg):
        super().__init__(cfg)
        for module in self.model.modules():
            if hasattr(module, "set_gradient_divide_factor"):
                module.set_force_sum_reduction_for_comms(True)
                module.set_gradient_divide_factor(1.0)


def _summing(rank, data, output):
    return losses(train(tiny_config(data, output, *FIVE_STEPS, *FSDP), False, SummingTrainer))


@needs_fsdp
def test_control_fsdp_with_wrong_gradients_fails_the_comparison(shapes, ddp, tmp_path):
    curve, (expected, checkpoint, _) = run_ranks(2, _summing, shapes, tmp_path)[0], ddp[1]
    assert curve[0] == expected[0] and curve != pytest.approx(expected, rel=1e-4)
    with pytest.raises(AssertionError):
        assert_close(saved(tmp_path)["model"], checkpoint["model"], atol=1e-4, rtol=1e-4)


CLIP = ("SOLVER.CLIP_GRADIENTS.ENABLED", True, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE", 0.01)


@needs_fsdp
@pytest.mark.parametrize(
    "world, options",
    [
        (4, ("MODEL.SYNC_BN.GROUP", "Contiguous", "MODEL.SYNC_BN.GROUP_SIZE", 2)),
        (2, ("SOLVER.AMP.ENABLED", True, *CLIP)),
        (2, (*CLIP, "SOLVER.CLIP_GRADIENTS.CLIP_TYPE", "norm", *FPN_OPTIONS, *MASK_OPTIONS)),
    ],
    ids=["groups", "bf16-clip-value", "mask-fpn-clip-norm"],
)
def test_fsdp_agrees_with_ddp_within_1e_4(shapes, tmp_path, world, options):
    options += ("DATASETS.TEST", (), "SOLVER.MAX_ITER", 5, "SOLVER.BASE_LR", 0.002)
    ddp, fsdp = (
        run(world, shapes, tmp_path / m, *options, "SOLVER.PARALLEL", m) for m in ("DDP", "FSDP")
    )
    assert fsdp[0] == pytest.approx(ddp[0], rel=1e-4)
    assert_close(fsdp[1]["model"], ddp[1]["model"], atol=1e-4, rtol=1e-4)
    assert fsdp[1]["model"]["roi_heads.box_predictor.cls_score.bias"].any()
    assert (
        fsdp[1]["model"][
            "backbone" + ".bottom_up" * ("norm" in options) + ".stem.conv1.norm.running_var"
        ].dtype
        == torch.float32
    )


class Ids(DatasetEvaluator):
    def reset(self):
        self.ids = []

    def process(self, inputs, outputs):
        self.ids += [sample["image_id"] for sample in inputs]


class UnpaddedTrainer(QuietTrainer):
    @classmethod
    def build_test_loader(cls, cfg, dataset_name):
        return build_detection_test_loader(cfg, dataset_name)


def _sharded(rank, data, output):
    cfg, evaluator = tiny_config(data, output, *FSDP), Ids()
    trainer = UnpaddedTrainer(cfg)
    trainer.test(cfg, trainer.model, evaluator)
    parameters = list(trainer.model.parameters())
    return evaluator.ids, sum(p.to_local().numel() for p in parameters) / sum(
        p.numel() for p in parameters
    )


@needs_fsdp
def test_parameters_are_sharded_and_padding_reaches_no_evaluator(shapes, tmp_path):
    (first, share), (second, _) = run_ranks(2, _sharded, shapes, tmp_path)
    assert sorted(first + second) == [f"test_{n:04d}" for n in range(5)]
    assert share == pytest.approx(0.5, abs=0.02)


@pytest.mark.skipif(not needs_fsdp.args[0], reason="this torch has fully_shard")
def test_an_old_torch_gets_a_clear_message(shapes, tmp_path):
    assert "Upgrade torch" in error_of(QuietTrainer, tiny_config(shapes, tmp_path, *FSDP))


def _invariant(rank, data, output, *overrides):
    cfg = tiny_config(data, output, "DATASETS.TEST", (), "SOLVER.MAX_ITER", 3, *overrides)
    trainer = QuietTrainer(cfg)
    build_precise_bn_hook(cfg, trainer.model).update_stats()
    precise = {k.removeprefix("module."): v for k, v in statistics(trainer.model).items()}
    trainer.resume_or_load()
    trainer.train()
    names = [name for name in trainer.storage.histories() if "loss" in name]
    return {name: losses(trainer, name) for name in names}, precise


@pytest.mark.parametrize(
    "model, worlds",
    [((), (2, 4)), (MASK_OPTIONS, (2,)), (FPN_OPTIONS, (2,)), (FPN_OPTIONS + MASK_OPTIONS, (2, 4))],
    ids=["faster-c4", "mask-c4", "faster-fpn", "mask-fpn"],
)
def test_a_step_is_the_same_on_any_rank_count(shapes, tmp_path, model, worlds):
    options = (*model, *INVARIANT, "SOLVER.CHECKPOINT_PERIOD", 1, "SOLVER.BASE_LR", 0.002)
    expected, precise = run_ranks(1, _invariant, shapes, tmp_path / "1", *options)[0]

    def gradients(folder):  # the momentum after the first step
        state = saved(folder, "model_0000000.pth")["trainer"]["_trainer"]["optimizer"]["state"]
        return torch.cat([entry["momentum_buffer"].flatten() for entry in state.values()])

    for world in worlds:
        curves, stats = run_ranks(world, _invariant, shapes, tmp_path / str(world), *options)[0]
        for name, curve in expected.items():
            assert curves[name][0] == pytest.approx(curve[0], rel=1e-5)
        assert curves["total_loss"] == pytest.approx(expected["total_loss"], rel=1e-3)
        assert worst_error(stats, precise) < 1e-4
        gap = gradients(tmp_path / str(world)) - gradients(tmp_path / "1")
        assert gap.norm() < 1e-3 * gradients(tmp_path / "1").norm()

    (tmp_path / "resumed").mkdir()
    shutil.copy(tmp_path / "2/model_0000001.pth", tmp_path / "resumed")
    resumed = run_ranks(1, _invariant, shapes, tmp_path / "resumed", *options)[0][0]
    assert resumed["total_loss"] == pytest.approx(expected["total_loss"][2:], rel=1e-3)


def test_control_with_the_switch_off_differs(shapes, tmp_path):
    one, two = (run_ranks(n, _invariant, shapes, tmp_path / str(n))[0] for n in (1, 2))
    assert two[0]["total_loss"][0] != pytest.approx(one[0]["total_loss"][0], rel=1e-3)
    assert worst_error(two[1], one[1]) > 1e-2


def test_the_switch_sets_the_weighting_and_logs_it(shapes, log):
    for flag, expected in ((False, "ranks"), (True, "elements")):
        model = QuietTrainer.build_model(tiny_config(shapes, "", "SOLVER.RANK_INVARIANT", flag))
        assert {m.weighting for m in model.modules() if isinstance(m, SyncBatchNorm)} == {expected}
    assert "set weighting='elements' on 24" in log.text


@pytest.mark.parametrize(
    "overrides, name",
    [
        (("MODEL.RESNETS.NORM", "BN"), "backbone.stem.conv1.norm"),
        (("MODEL.SYNC_BN.GROUP", "Node"), "MODEL.SYNC_BN.GROUP is 'Node'"),
        (("MODEL.ROI_HEADS.NAME", "CascadeROIHeads"), "CascadeROIHeads"),
        (("DATALOADER.SAMPLER_TRAIN", "TrainingSampler"), "TrainingSampler"),
    ],
)
def test_what_cannot_be_invariant_is_refused_by_name(shapes, tmp_path, overrides, name):
    error = error_of(QuietTrainer, tiny_config(shapes, tmp_path, *INVARIANT, *overrides))
    assert "RANK_INVARIANT is set, but" in error and name in error
