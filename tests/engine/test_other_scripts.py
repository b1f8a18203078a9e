"""Other people's loaders, models and steps under SOLVER.VIRTUAL_RANKS: right, or refused."""

import pytest
import torch
import torch.distributed as dist
from detectors import (
    QuietTrainer,
    StockTrainer,
    losses,
    saved,
    tiny_config,
    train,
    train_with,
)
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.data import transforms as T
from detectron2.engine import TrainerBase, hooks
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.utils import comm
from ranks import error_of, run_ranks
from reference import identical
from torch.testing import assert_close

from d2_syncbn import audit_bn

TWO = ("SOLVER.VIRTUAL_RANKS", 2, "DATASETS.TEST", ())
THREADS = ("SOLVER.VIRTUAL_RANKS_AS", "threads")
STOCK = ("DATALOADER.SAMPLER_TRAIN", "TrainingSampler", "MODEL.SYNC_BN.ENABLED", False)


@META_ARCH_REGISTRY.register()
class NormalisedRCNN(GeneralizedRCNN):
    """Divides its losses by the mean number of objects over the ranks, as FCOS does."""

    def forward(self, batch):
        count = torch.tensor(sum(len(sample["instances"]) for sample in batch) + comm.get_rank())
        dist.all_reduce(count)
        scale = comm.get_world_size() / count
        return {name: loss * scale for name, loss in super().forward(batch).items()}


class ProjectTrainer(QuietTrainer):
    @classmethod
    def build_model(cls, cfg):
        model = super().build_model(cfg).double()
        for name, layer in model.named_modules():  # the box losses want float32
            if name.endswith(("anchor_deltas", "bbox_pred", "objectness_logits")):
                layer.register_forward_hook(lambda _, args, output: output.float())
        return model

    @classmethod
    def build_train_loader(cls, cfg):
        mapper = DatasetMapper(cfg, True, augmentations=[T.ResizeShortestEdge(64)])
        sampler = torch.utils.data.DistributedSampler(range(10), seed=cfg.SEED)
        return build_detection_train_loader(
            cfg, mapper=mapper, sampler=sampler, aspect_ratio_grouping=False
        )


def _project(rank, data, output, count):
    options = ("MODEL.META_ARCHITECTURE", "NormalisedRCNN", "SOLVER.IMS_PER_BATCH", 3)
    options += ("SOLVER.VIRTUAL_RANKS", count, "DATASETS.TEST", (), "SOLVER.WARMUP_ITERS", 0)
    return losses(
        train(tiny_config(data, output, *STOCK, *THREADS, *options), False, ProjectTrainer)
    )


def test_a_projects_loader_layers_and_normaliser_compute_what_real_ranks_do(shapes, tmp_path):
    real = run_ranks(3, _project, shapes, tmp_path / "real", 0)[0]
    for world in (1, 2):
        virtual = run_ranks(world, _project, shapes, tmp_path / f"{world}", 3)[0]
        assert virtual == pytest.approx(real, rel=1e-6)
    assert identical(saved(tmp_path / "1")["model"], saved(tmp_path / "2")["model"])
    assert_close(saved(tmp_path / "1")["model"], saved(tmp_path / "real")["model"])


def _stock_sampler(rank, data, output, *overrides):
    return losses(train(tiny_config(data, output, *TWO, *STOCK, *overrides)))


def test_detectron2s_sampler_and_layer_give_the_same_bits_on_any_processes(shapes, tmp_path):
    one, two = (run_ranks(n, _stock_sampler, shapes, tmp_path / f"{n}")[0] for n in (1, 2))
    assert one == two and identical(*(saved(tmp_path / n)["model"] for n in "12"))
    real = ("SOLVER.VIRTUAL_RANKS", 0)
    assert one == pytest.approx(run_ranks(2, _stock_sampler, shapes, "", *real)[0], rel=1e-3)


class WrappedStep(QuietTrainer):
    def run_step(self):
        super().run_step()
        self.storage.put_scalar("wrapped", 1)


def test_threads_serve_a_step_that_wraps_ours_if_they_are_asked_for(shapes, tmp_path):
    cfg = tiny_config(shapes, tmp_path, *TWO, *THREADS)
    assert losses(train(cfg, False, WrappedStep), "wrapped") == [1, 1]


def test_the_stock_trainer_with_our_loader_is_refused(shapes, tmp_path):
    def run():
        StockTrainer(tiny_config(shapes, tmp_path, *TWO, "TEST.PRECISE_BN.ENABLED", False)).train()

    assert "without the virtual ranks" in error_of(run)


def _parameters_drift(rank, data, output):
    def drift(trainer):
        trainer.model.module.roi_heads.box_predictor.cls_score.bias.data += rank

    cfg = tiny_config(data, output, *TWO, "TEST.PRECISE_BN.ENABLED", False)
    error = error_of(train_with, [hooks.CallbackHook(after_step=drift)], cfg)
    return error, audit_bn(
        torch.nn.Linear(1, 1).apply(lambda m: m.bias.data.fill_(rank))
    ).differing_parameters


def test_parameters_that_differ_between_processes_are_found(shapes, tmp_path):
    for error, differing in run_ranks(2, _parameters_drift, shapes, tmp_path):
        assert "different values of roi_heads.box_predictor.cls_score.bias" in error
        assert differing == ("bias",)


def test_detectron2s_loader_with_our_samplers_name_gets_the_way_out(shapes, tmp_path):
    class Trainer(QuietTrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return build_detection_train_loader(cfg)

    assert "Return d2_syncbn's build_train_loader" in error_of(Trainer, tiny_config(shapes, ""))


class OwnLoop(QuietTrainer):
    def train(self):
        TrainerBase.train(self, self.start_iter, self.max_iter)


class OwnCheckpointer(QuietTrainer):
    def build_hooks(self):
        self.checkpointer = DetectionCheckpointer(self.model, self.cfg.OUTPUT_DIR)
        theirs, kind = hooks.PeriodicCheckpointer(self.checkpointer, 1), hooks.PeriodicCheckpointer
        return [theirs if isinstance(hook, kind) else hook for hook in super().build_hooks()]


class LikeAdelaiDets(OwnLoop, OwnCheckpointer):
    pass


def test_a_subclasss_own_loop_saves_with_its_own_checkpointer_or_is_refused(shapes, tmp_path):
    cfg = tiny_config(shapes, tmp_path, "DATASETS.TEST", ())
    assert "training loop of its own" in error_of(OwnLoop(cfg).train)
    assert "checkpointer was replaced" in error_of(OwnCheckpointer(cfg).train)
    virtual = LikeAdelaiDets(tiny_config(shapes, tmp_path, *TWO))
    assert "needs a process" in error_of(virtual.train)
    LikeAdelaiDets(cfg).train()
    assert saved(tmp_path)["iteration"] == 1
