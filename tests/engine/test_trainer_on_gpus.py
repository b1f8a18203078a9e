"""The trainer's seeds, state and host syncs on a GPU."""

import shutil
import time

import pytest
import torch
import torch.distributed as dist
from detectors import QuietTrainer, tiny_config, train, train_with
from detectron2.engine import HookBase
from ranks import error_of, run_ranks

from d2_syncbn.core.batch_norm.kinds import unwrap

pytestmark = pytest.mark.gpu

SHORT = ("DATASETS.TEST", (), "TEST.PRECISE_BN.ENABLED", False, "SOLVER.CHECKPOINT_PERIOD", 1)


def remember(model, args, output):
    model.on_host.append(torch.ones(1))
    model.mixed += [torch.ones(1), output["loss_cls"].detach()]


class Trainer(QuietTrainer):
    @classmethod
    def build_model(cls, cfg):
        drawn = torch.rand(3, device=cfg.MODEL.DEVICE)
        model = super().build_model(cfg)
        model.drawn, model.on_host, model.mixed = drawn, [], []
        model.register_forward_hook(remember)
        return model


def _drawn(rank, data, output, device):
    return Trainer(tiny_config(data, output, *SHORT, "MODEL.DEVICE", device)).model.drawn.tolist()


@pytest.mark.parametrize("gpu", ["cuda", pytest.param("cuda:1", marks=pytest.mark.two_gpus)])
def test_the_seed_reaches_the_gpu_before_the_model_is_built(shapes, tmp_path, gpu):
    """These ranks have not started CUDA, as the one rank of --num-gpus 1 has not."""
    first, second = (run_ranks(1, _drawn, shapes, tmp_path, gpu) for _ in range(2))
    assert first == second


def test_a_resume_leaves_each_tensor_on_its_kind_of_device(shapes, tmp_path):
    def run(name):
        cfg = tiny_config(shapes, tmp_path / name, *SHORT, "MODEL.DEVICE", "cuda")
        return train(cfg, True, Trainer)

    run("a")
    (tmp_path / "b").mkdir()
    shutil.copy(tmp_path / "a/model_0000000.pth", tmp_path / "b")
    trainer = run("b")
    kinds = [tensor.device.type for tensor in trainer.model.on_host + trainer.model.mixed]
    assert trainer.start_iter == 1
    assert kinds == ["cpu", "cpu", "cpu", "cuda", "cpu", "cuda"]


class Parting(HookBase):
    """Rank 0 skips the model, and waits for its collective outside torch.distributed."""

    def after_step(self):
        if dist.get_rank() == 1:
            with torch.no_grad():
                self.trainer.model(next(self.trainer.data_loader))
        work = dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
        while not work.is_completed():
            time.sleep(0.01)


def _parting(rank, data, output):
    cfg = tiny_config(data, output, *SHORT, "MODEL.DEVICE", "cuda")
    raise SystemExit(error_of(train_with, [Parting()], cfg))


def test_a_rank_that_waits_as_under_nccl_is_found(shapes, tmp_path):
    with pytest.raises(
        AssertionError, match="rank 0 is in another collective, in the hook Parting"
    ):
        run_ranks(2, _parting, shapes, tmp_path, device="cuda", timeout=60)


def _syncs(rank, data, output, count, *overrides):
    """Those of the third iteration, with its hooks, outside the model's forward."""
    from simulated_device import counters

    options = ("MODEL.DEVICE", "cuda", "SOLVER.VIRTUAL_RANKS", count, "SOLVER.MAX_ITER", 5)
    options += ("DATASETS.TEST", (), "TEST.PRECISE_BN.ENABLED", False)
    trainer = QuietTrainer(tiny_config(data, output, *options, *overrides))
    starts, ends = [], []
    model = unwrap(trainer.model)
    model.register_forward_pre_hook(lambda *_: starts.append(counters()["host_syncs"]))
    model.register_forward_hook(lambda *_: ends.append(counters()["host_syncs"]))
    trainer.train()
    return starts[3] - ends[2]


@pytest.mark.simulated
def test_at_most_8_host_syncs_of_a_step_are_ours(shapes, tmp_path):
    deep = ("MODEL.BACKBONE.NAME", "build_resnet_backbone")
    for ranks, options in ((1, ()), (2, deep)):
        syncs = run_ranks(ranks, _syncs, shapes, tmp_path, ranks, *options, device="cuda")
        assert 1 <= max(syncs) <= 8
