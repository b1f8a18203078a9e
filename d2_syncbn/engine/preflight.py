"""Finding all that is wrong with a config before the model is built."""

import os
from collections.abc import Iterable
from functools import partial

from detectron2 import modeling
from detectron2.config import CfgNode

from .. import compat
from ..config import check_choice, look_up
from ..core.comm.collectives import failing_together, get_world_size
from ..core.comm.groups import check_group_size
from ..core.errors import Check, InputError, problems_of
from ..data.catalog import prepare_dataset
from ..data.checks import dataset_checks
from ..data.samplers import SOURCES, check_batch_size
from ..data.train_loader import sampler_entry
from ..evaluation.build import evaluator_type
from ..modeling.build import register_parts
from ..modeling.invariant.check import check_invariant_config
from ..modeling.sync_groups import SYNC_GROUP_REGISTRY
from .hooks.precise_bn import check_num_iter, hook_entry
from .parallel import MODES
from .step import AMP_DTYPES

HAVE_ROI_HEADS = ("GeneralizedRCNN", "PanopticFPN", "RankInvariantRCNN")


def run_checks(checks: Iterable[Check]) -> None:
    """Raise one error that lists every problem. Every rank must call this."""
    with failing_together():
        if problems := problems_of(checks):
            lines = "\n".join(problems).replace("\n", "\n  ")
            raise InputError(f"The run cannot start:\n  {lines}")


def config_checks(
    cfg: CfgNode, *, training: bool = True, data: bool = True, evaluators: bool = True
) -> list[Check]:
    register_parts()
    model, sync = cfg.MODEL, cfg.MODEL.SYNC_BN
    names = [
        (modeling.META_ARCH_REGISTRY, model.META_ARCHITECTURE, "MODEL.META_ARCHITECTURE"),
        (SYNC_GROUP_REGISTRY, sync.GROUP, "MODEL.SYNC_BN.GROUP"),
    ]
    if model.META_ARCHITECTURE in HAVE_ROI_HEADS:
        names.append((modeling.BACKBONE_REGISTRY, model.BACKBONE.NAME, "MODEL.BACKBONE.NAME"))
        names.append((modeling.ROI_HEADS_REGISTRY, model.ROI_HEADS.NAME, "MODEL.ROI_HEADS.NAME"))
    checks: list[Check] = [partial(look_up, *name) for name in names]
    if sync.ENABLED and sync.GROUP == "Contiguous" and training:
        key = "MODEL.SYNC_BN.GROUP_SIZE"
        checks.append(partial(check_group_size, sync.GROUP_SIZE, get_world_size(), key))
    if training:
        checks += _training_checks(cfg)
    if data:
        nodes = {"RetinaNet": "RETINANET", **dict.fromkeys(HAVE_ROI_HEADS, "ROI_HEADS")}
        node = nodes.get(model.META_ARCHITECTURE)
        checks += dataset_checks(
            cfg.DATASETS.TRAIN if training else (),
            cfg.DATASETS.TEST,
            prepare=partial(prepare_dataset, cfg),
            class_count=(f"MODEL.{node}.NUM_CLASSES", model[node].NUM_CLASSES) if node else None,
        )
    if evaluators:
        checks += [partial(evaluator_type, name) for name in cfg.DATASETS.TEST]
    return checks


def _training_checks(cfg: CfgNode) -> list[Check]:
    solver, source = cfg.SOLVER, cfg.DATALOADER.PADDED_SAMPLER.SOURCE
    checks: list[Check] = [
        partial(sampler_entry, cfg),
        partial(check_choice, source, SOURCES, "DATALOADER.PADDED_SAMPLER.SOURCE"),
        partial(check_choice, solver.PARALLEL, MODES, "SOLVER.PARALLEL"),
        partial(check_choice, solver.AMP.DTYPE, AMP_DTYPES, "SOLVER.AMP.DTYPE"),
    ]
    if not solver.REFERENCE_WORLD_SIZE:  # else the batch is scaled to the ranks
        checks.append(partial(check_batch_size, solver.IMS_PER_BATCH, get_world_size()))
    if cfg.TEST.PRECISE_BN.ENABLED:
        checks += [partial(hook_entry, cfg), partial(check_num_iter, cfg.TEST.PRECISE_BN.NUM_ITER)]
    if solver.PARALLEL == "FSDP":
        checks.append(compat.fully_shard)
    if solver.RANK_INVARIANT:
        checks.append(partial(check_invariant_config, cfg))
    return checks


def check_weights(path: str, key: str, *, required: bool = False) -> None:
    if not path and required:
        raise InputError(f"{key} is empty, so there is nothing to evaluate. Give a checkpoint.")
    if path and "://" not in path and not os.path.isfile(path.partition("?")[0]):
        raise InputError(
            f"{key} is {path!r}, which is not a file. Give a checkpoint (convert-weights makes one "
            'from MoCo, torchvision or timm weights), or "" to train from scratch.'
        )
