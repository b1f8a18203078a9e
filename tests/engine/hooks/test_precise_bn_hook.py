import copy
import itertools
from typing import NamedTuple

import pytest
import torch
from detectors import (
    FPN_OPTIONS,
    MASK_OPTIONS,
    RETINANET_OPTIONS,
    QuietTrainer,
    TrainerWithOurHook,
    losses,
    needs_fsdp,
    saved,
    tiny_config,
    train,
)
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.engine import HookBase, hooks
from detectron2.layers import CycleBatchNormList
from detectron2.modeling import build_model as build_stock_model
from detectron2.utils.events import EventStorage
from ranks import error_of, run_ranks
from reference import identical, pooled, record_inputs, statistics, worst_error
from torch import nn

from d2_syncbn import (
    HOOK_REGISTRY,
    DistributedPreciseBN,
    SyncBatchNorm,
    build_precise_bn_hook,
    build_train_loader,
    convert_sync_batchnorm,
    update_bn_stats,
)
from d2_syncbn.engine.parallel import parallelize
from d2_syncbn.modeling.build import build_model
from d2_syncbn.modeling.roi_heads import register_roi_heads

STOCK_LAYERS = ("MODEL.SYNC_BN.ENABLED", False)


def batches_of(cfg, count=2):
    return list(itertools.islice(build_train_loader(cfg), count))


def seeded_model(cfg):
    torch.manual_seed(0)
    return build_model(cfg)


def one_pass(model, batches, hook=DistributedPreciseBN):
    seen = record_inputs(model)
    hook(0, model, batches, len(batches)).update_stats()
    return Pass(statistics(model), dict(seen))


def ordinary_inputs(model, batches):
    """What each BN layer receives in whole forwards, with no hook of ours."""
    seen = record_inputs(model)
    with torch.no_grad(), EventStorage():
        for batch in batches:
            model(batch)
    return dict(seen)


class Pass(NamedTuple):
    """One rank's statistics, the inputs of its BN layers, and what a test has observed."""

    statistics: dict
    inputs: dict
    observed: object = None


def faults(passes):
    """Good statistics are identical on all ranks, and are what one process would compute."""
    first = passes[0].statistics
    found = []
    if not all(identical(own.statistics, first) for own in passes):
        found.append("the ranks differ")
    if not worst_error(first, pooled([own.inputs for own in passes])) < 1e-5:
        found.append("the values are wrong")
    return found


def _both_hooks(rank, data):
    cfg = tiny_config(data, "", *STOCK_LAYERS)
    batches = batches_of(cfg, 3)
    return [
        one_pass(seeded_model(cfg), batches, h) for h in (hooks.PreciseBN, DistributedPreciseBN)
    ]


def test_detectron2s_hook_fails_the_check_that_ours_passes(shapes):
    stock, ours = zip(*run_ranks(2, _both_hooks, shapes))
    assert faults(stock) == ["the ranks differ", "the values are wrong"]
    assert not faults(ours)


def _shortcut(rank, data, overrides):
    cfg = tiny_config(data, "", *STOCK_LAYERS, *overrides)
    model, batches, later_calls = seeded_model(cfg), batches_of(cfg), []
    seen = ordinary_inputs(copy.deepcopy(model), batches)
    for part in (model.backbone.fpn_output2, model.proposal_generator):
        part.register_forward_pre_hook(lambda module, _: later_calls.append(type(module).__name__))
    return Pass(one_pass(model, batches).statistics, seen, set(later_calls))


@pytest.mark.parametrize("fpn_norm, reached", [("", set()), ("naiveSyncBN", {"Conv2d"})])
def test_skipping_work_gives_the_statistics_of_the_full_pass(shapes, fpn_norm, reached):
    results = run_ranks(2, _shortcut, shapes, [*FPN_OPTIONS, "MODEL.FPN.NORM", fpn_norm])
    assert not faults(results)
    assert results[0].observed == reached


def _c4_pass(rank, data):
    cfg = tiny_config(data, "", *STOCK_LAYERS)
    model, batches = seeded_model(cfg), batches_of(cfg)
    ordinary = copy.deepcopy(model)
    channel_strides = []
    model.backbone.res3.register_forward_pre_hook(
        lambda _, args: channel_strides.append(args[0].stride(1))
    )
    stats = one_pass(model, batches).statistics  # which leaves the generator where it was
    seen = ordinary_inputs(ordinary, batches)
    assert repr(model) == repr(ordinary)
    return Pass(stats, seen, channel_strides)


def test_the_faster_cpu_kernels_give_the_statistics_of_the_ordinary_ones(shapes):
    results = run_ranks(2, _c4_pass, shapes)
    assert not faults(results)
    assert results[0].observed == [1, 1]  # channels_last


def _no_foreground(rank, data):
    heads = ["MODEL.ROI_BOX_HEAD.NUM_CONV", 1, "MODEL.ROI_BOX_HEAD.CONV_DIM", 8]
    heads += ["MODEL.ROI_BOX_HEAD.NORM", "SyncBN", "MODEL.ROI_MASK_HEAD.NORM", "SyncBN"]
    cfg = tiny_config(
        data, "", *FPN_OPTIONS, *MASK_OPTIONS, *heads, "MODEL.ROI_MASK_HEAD.NUM_CONV", 1
    )
    model, batches = seeded_model(cfg), batches_of(cfg)
    for sample in itertools.chain(*batches) if rank == 1 else ():
        sample["instances"] = sample["instances"][:0]
    wrapped = nn.parallel.DistributedDataParallel(model)
    with EventStorage():
        sum(wrapped(batches[0]).values()).backward()
    assert model.roi_heads.mask_head.mask_fcn1.norm.weight.grad.abs().sum() > 0
    return one_pass(copy.deepcopy(model).requires_grad_(False), batches)  # as an EMA model is made


def test_an_ema_copy_of_mask_rcnn_with_no_foreground_on_one_rank(shapes):
    results = run_ranks(2, _no_foreground, shapes)
    assert not faults(results)
    assert results[1].inputs["roi_heads.mask_head.mask_fcn1.norm"][0].numel() == 0


def _retinanet(rank, data):
    cfg = tiny_config(data, "", *RETINANET_OPTIONS)
    model = seeded_model(cfg)
    model.head.cls_subnet.insert(1, CycleBatchNormList(3, nn.BatchNorm2d, num_features=16))
    convert_sync_batchnorm(model)
    normalizer = getattr(model, "loss_normalizer", None)
    result = one_pass(model, batches_of(cfg))
    assert getattr(model, "loss_normalizer", None) == normalizer
    assert isinstance(model.head.cls_subnet[1][2], SyncBatchNorm)
    return result


def test_retinanet_with_a_bn_layer_for_each_level(shapes):
    results = run_ranks(2, _retinanet, shapes)
    assert not faults(results)
    assert "head.cls_subnet.1.2" in results[0].inputs


def test_an_error_leaves_a_cycle_at_its_start():
    cycle, x = CycleBatchNormList(2, num_features=3), torch.randn(2, 3, 4, 4)
    assert "TypeError" in error_of(update_bn_stats, cycle, [x], 1, forward=lambda m, x: m(x) + "")
    cycle(x)
    assert [int(layer.num_batches_tracked) for layer in cycle] == [1, 0]


def _exact_pass(rank, data):
    sizes = ("INPUT.MIN_SIZE_TRAIN", (64,), "SOLVER.IMS_PER_BATCH", 3)
    sizes += (
        "DATALOADER.PADDED_SAMPLER.SOURCE",
        "repeat_factor",
        "DATALOADER.REPEAT_THRESHOLD",
        9.0,
    )
    cfg = tiny_config(data, "", "TEST.PRECISE_BN.NUM_ITER", -1, "DATALOADER.NUM_WORKERS", 1, *sizes)
    model, ids = seeded_model(cfg), []
    model.register_forward_pre_hook(lambda _, args: ids.append(args[0][0]["image_id"]))
    counted = build_precise_bn_hook(cfg, model).update_stats().batches[rank]
    assert "where the data ends" in error_of(
        DistributedPreciseBN, 0, model, itertools.count(), None
    )
    return ids[:counted]


def test_an_exact_pass_leaves_out_the_padding(shapes):
    ids = itertools.chain(*run_ranks(3, _exact_pass, shapes))
    assert sorted(ids) == [f"trainval_{n:04d}" for n in range(10)]


def _training(rank, data, output, *overrides):
    trainer = train(tiny_config(data, output, *overrides))
    return losses(trainer), statistics(trainer.model)


@pytest.mark.parametrize("sampler", ["PaddedTrainingSampler", "TrainingSampler"])
def test_turning_it_on_does_not_change_the_losses(shapes, tmp_path, sampler):
    options = ("SOLVER.MAX_ITER", 3, "TEST.EVAL_PERIOD", 1, "DATASETS.TEST", ())
    options += ("DATALOADER.SAMPLER_TRAIN", sampler, "TEST.PRECISE_BN.ENABLED")
    on, off = (
        run_ranks(2, _training, shapes, tmp_path, *options, flag)[0] for flag in (True, False)
    )
    assert on[0] == off[0]
    assert not identical(on[1], off[1])


class Marker(HookBase):
    def __init__(self, cfg, model):
        self.model = model

    def after_step(self):
        self.model.backbone.stem.conv1.norm.running_mean.fill_(7)


HOOK_REGISTRY.register(Marker)


def test_a_users_hook_by_name_reaches_the_checkpoint_and_is_audited(shapes, tmp_path):
    trainer = train(
        tiny_config(shapes, tmp_path, "TEST.PRECISE_BN.NAME", "Marker", "DATASETS.TEST", ())
    )
    assert saved(tmp_path)["model"]["backbone.stem.conv1.norm.running_mean"].eq(7).all()
    assert trainer.storage.latest()["bn_audit/differing_layers"][0] == 0


def _checkpointed(rank, data, output, trainer_class):
    cfg = tiny_config(
        data, output, "DATASETS.TEST", (), "DATALOADER.SAMPLER_TRAIN", "TrainingSampler"
    )
    build_train_loader(cfg)  # registers the folder
    register_roi_heads()
    if trainer_class is TrainerWithOurHook:  # a config that never saw add_syncbn_config
        del cfg.TEST.PRECISE_BN["NAME"], cfg.MODEL["SYNC_BN"], cfg.SOLVER["PARALLEL"]
    trainer = trainer_class(cfg)
    seen = record_inputs(trainer.model)
    trainer.train()
    steps = cfg.SOLVER.MAX_ITER
    return {name.removeprefix("module."): inputs[steps:] for name, inputs in seen.items()}


@pytest.mark.parametrize("trainer_class, world", [(QuietTrainer, 2), (TrainerWithOurHook, 1)])
def test_the_saved_checkpoint_has_the_precise_statistics(shapes, tmp_path, trainer_class, world):
    """detectron2's DefaultTrainer cannot wrap a CPU model in DDP, so that case has one rank."""
    expected = pooled(run_ranks(world, _checkpointed, shapes, tmp_path, trainer_class))
    register_roi_heads()
    model = build_stock_model(tiny_config(shapes, ""))
    model.load_state_dict(saved(tmp_path)["model"])
    assert len(expected) == 24
    assert worst_error(statistics(model), expected) < 1e-5


def _misplaced(rank):
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.engine import TrainerBase

    model, errors = nn.BatchNorm1d(2), []
    saver = hooks.PeriodicCheckpointer(DetectionCheckpointer(model), 9) if rank == 0 else None
    for other in (saver, hooks.EvalHook(0, dict), hooks.PreciseBN(0, model, [], 1)):
        trainer = TrainerBase()
        trainer.register_hooks([other, DistributedPreciseBN(0, model, [], 1)])
        errors.append(error_of(trainer.train, 0, 9))
    return errors


def test_a_misplaced_hook_says_so_on_every_rank():
    causes = ["after PeriodicCheckpointer", "after EvalHook", "beside detectron2's"]
    for errors in run_ranks(2, _misplaced):
        assert all(cause in e and "Override build_hooks" in e for cause, e in zip(causes, errors))


class BrightTrainer(TrainerWithOurHook):
    """The README's lines, in a trainer whose loader has a mapper of its own."""

    @classmethod
    def build_train_loader(cls, cfg):
        def mapper(record):
            sample = DatasetMapper(cfg, True)(record)
            return {**sample, "image": sample["image"] + 1000.0}

        return build_detection_train_loader(cfg, mapper=mapper)


@pytest.mark.parametrize("name", ["DistributedPreciseBN", "PreciseBN"])
def test_the_hook_alone_follows_the_trainers_loader(shapes, tmp_path, log, name):
    options = ("DATASETS.TEST", (), "DATALOADER.SAMPLER_TRAIN", "TrainingSampler")
    cfg = tiny_config(shapes, tmp_path, *options, "TEST.PRECISE_BN.NAME", name)
    build_train_loader(cfg)  # registers the folder
    register_roi_heads()
    trainer, brightest = BrightTrainer(cfg), []
    trainer.model.backbone.register_forward_pre_hook(lambda _, x: brightest.append(x[0].max()))
    trainer.train()
    assert len(brightest) == 4
    assert min(brightest) > 800
    assert ("bn_audit/differing_layers" in trainer.storage.latest()) == (
        name == "DistributedPreciseBN"
    )


def test_it_says_so_when_there_is_no_layer_to_update(shapes, log):
    cfg = tiny_config(shapes, "", "MODEL.RESNETS.NORM", "FrozenBN")
    assert build_precise_bn_hook(cfg, build_model(cfg)) is None
    assert "PreciseBN is enabled, but the model has no BN layer" in log.text


def _sharded_retinanet(rank, data):
    cfg = tiny_config(data, "", *RETINANET_OPTIONS)
    model = parallelize(seeded_model(cfg), "FSDP")
    before = getattr(model, "loss_normalizer", None)
    DistributedPreciseBN(0, model, batches_of(cfg), 2).update_stats()
    assert getattr(model, "loss_normalizer", None) == before


@needs_fsdp
def test_the_attributes_of_a_sharded_module_are_put_back(shapes):
    run_ranks(2, _sharded_retinanet, shapes)
