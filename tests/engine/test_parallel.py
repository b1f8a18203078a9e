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
from reference import identical
from torch.testing import assert_close

FSDP = ("SOLVER.PARALLEL", "FSDP")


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
        assert curve == expected[0][3:]
        assert identical(checkpoint, expected[1])


@needs_fsdp
def test_fsdp_equals_ddp_when_the_ranks_images_differ_much_in_size(shapes, tmp_path):
    """The head's two paths order FSDP's collectives differently, so all ranks must take one."""
    options = ("SOLVER.MAX_ITER", 6, "SOLVER.IMS_PER_BATCH", 2, "INPUT.MAX_SIZE_TRAIN", 400)
    options += ("INPUT.MIN_SIZE_TRAIN", (96, 256), "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 17)
    expected = run(2, shapes, tmp_path / "ddp", *options)
    assert identical(run(2, shapes, tmp_path / "fsdp", *options, *FSDP), expected)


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
@pytest.mark.slow
def test_control_fsdp_with_wrong_gradients_fails_the_comparison(shapes, ddp, tmp_path):
    curve, (expected, checkpoint, _) = run_ranks(2, _summing, shapes, tmp_path)[0], ddp[1]
    assert curve[0] == expected[0]
    assert curve != pytest.approx(expected, rel=1e-4)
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
@pytest.mark.slow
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


def test_the_removed_switch_names_what_replaces_it_and_its_runs_still_open(shapes, tmp_path):
    cfg = tiny_config(shapes, tmp_path, "SOLVER.RANK_INVARIANT", True)
    assert "SOLVER.VIRTUAL_RANKS" in error_of(QuietTrainer, cfg)
    assert "bbox" in QuietTrainer.test(cfg, QuietTrainer.build_model(cfg))
