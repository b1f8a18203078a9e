"""Other people's loaders, models and steps under SOLVER.VIRTUAL_RANKS: right, or refused."""

import pytest
import torch
import torch.distributed as dist
from detectors import (
    QuietTrainer,
    losses,
    saved,
    tiny_config,
    train,
)
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.data import transforms as T
from detectron2.engine import TrainerBase, hooks
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.utils import comm
from ranks import error_of, run_ranks
from torch.testing import assert_close

from d2_syncbn import audit_bn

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
    return losses(train(tiny_config(data, output, *STOCK, *options), False, ProjectTrainer))


def test_a_projects_loader_layers_and_normaliser_compute_what_real_ranks_do(shapes, tmp_path):
    real = run_ranks(3, _project, shapes, tmp_path / "real", 0)[0]
    virtual = run_ranks(3, _project, shapes, tmp_path / "1", 3)[0]
    assert virtual == pytest.approx(real, rel=1e-6)
    assert_close(saved(tmp_path / "1")["model"], saved(tmp_path / "real")["model"])


def _differing(rank):
    layer = torch.nn.Linear(1, 1)
    layer.weight.data.fill_(1)
    layer.bias.data.fill_(rank)
    return audit_bn(layer).differing_parameters


def test_the_audit_finds_parameters_that_differ_between_ranks():
    assert run_ranks(2, _differing) == [("bias",)] * 2


def test_detectron2s_loader_with_our_samplers_name_gets_the_way_out(shapes, log):
    class Trainer(QuietTrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return build_detection_train_loader(cfg)

    assert "Unknown training sampler" in error_of(Trainer, tiny_config(shapes, ""))
    assert "return d2_syncbn's build_train_loader" in log.text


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
    LikeAdelaiDets(cfg).train()
    assert saved(tmp_path)["iteration"] == 1
