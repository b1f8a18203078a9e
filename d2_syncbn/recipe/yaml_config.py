"""Finding all that is wrong with a config before the first step, and saying it in one line each."""

import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2 import modeling
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.data.detection_utils import build_augmentation

from .. import compat
from ..config import check_choice, look_up
from ..core.comm.collectives import failing_together, get_world_size
from ..core.comm.context import hosted_ranks
from ..core.comm.groups import check_group_size
from ..core.errors import Check, InputError, describe, problems_of, some
from ..core.sampling.seeds import preserved_rng
from ..data.catalog import prepare_dataset
from ..data.checks import dataset_checks
from ..data.samplers import SOURCES, check_batch_size
from ..data.train_loader import sampler_entry
from ..engine.hooks.precise_bn import check_num_iter, hook_entry
from ..engine.parallel import MODES
from ..engine.saving.folder import check_writable
from ..engine.step import AMP_DTYPES
from ..evaluation.build import evaluator_type
from ..modeling.build import register_parts
from ..modeling.invariant.check import check_invariant_config
from ..modeling.sync_groups import SYNC_GROUP_REGISTRY
from .base import Settings, as_text, get_value

_HAVE_ROI_HEADS = ("GeneralizedRCNN", "PanopticFPN", "RankInvariantRCNN")
_LIBRARIES = ("d2_syncbn", "detectron2", "fvcore", "torch", "omegaconf", "yacs", "contextlib")

# detectron2 first looks at these keys in a step or an evaluation, so building does not check them.
_BOX_LOSSES = ("smooth_l1", "giou", "diou", "ciou")
_CHOICES = {
    "INPUT.MASK_FORMAT": ("polygon", "bitmask"),
    "INPUT.RANDOM_FLIP": ("horizontal", "vertical", "none"),
    "INPUT.FORMAT": ("BGR", "RGB", "L", "YUV-BT.601", "RGBA", "CMYK", "YCbCr", "HSV", "I", "F"),
    "MODEL.RPN.BBOX_REG_LOSS_TYPE": _BOX_LOSSES,
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": _BOX_LOSSES,
    "MODEL.RETINANET.BBOX_REG_LOSS_TYPE": _BOX_LOSSES,
}
_MINIMA = {
    "DATALOADER.NUM_WORKERS": 0,
    "INPUT.MIN_SIZE_TEST": 0,
    "INPUT.MAX_SIZE_TEST": 1,
    "INPUT.MAX_SIZE_TRAIN": 1,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 1,
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 1,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 0,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 1,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 1,
}


def run_checks(checks: Iterable[Check]) -> None:
    """Raise one error that lists every problem. Every rank must call this."""
    with failing_together():
        if problems := problems_of(checks):
            lines = "\n".join(problems).replace("\n", "\n  ")
            raise InputError(f"The run cannot start:\n  {lines}")


def check_minimum(value: Any, minimum: int, key: str) -> None:
    if not isinstance(value, int) or value < minimum:
        raise InputError(f"{key} is {value!r}. Use an integer of {minimum} or more.")


def settings_checks(settings: Settings, *, training: bool) -> list[Check]:
    """The checks that hold for both kinds of config."""
    checks: list[Check] = [partial(check_writable, settings.output_dir, settings.key("output_dir"))]
    if not training:
        return checks
    for name, minimum in {"max_iter": 1, "log_period": 1, "max_checkpoints": 0}.items():
        checks.append(partial(check_minimum, getattr(settings, name), minimum, settings.key(name)))
    for name, choices in {"parallel": MODES, "amp_dtype": AMP_DTYPES}.items():
        checks.append(partial(check_choice, getattr(settings, name), choices, settings.key(name)))
    if settings.parallel == "FSDP":
        checks.append(compat.fully_shard)
    if settings.virtual_ranks:
        checks.append(partial(_check_virtual_ranks, settings))
    return checks


def _check_virtual_ranks(settings: Settings) -> None:
    key, ddp = settings.key("virtual_ranks"), settings.ddp or {}
    hosted_ranks(settings.virtual_ranks, get_world_size(), key)
    if settings.parallel == "FSDP":
        raise InputError(f"{key} does not work with FSDP. Set {settings.key('parallel')} to DDP.")
    if options := [name for name in ("fp16_compression", "broadcast_buffers") if ddp.get(name)]:
        raise InputError(f"{key} replaces DDP, and has no {options[0]}. Turn that off.")


def yaml_checks(cfg: CfgNode, *, training: bool, data: bool, evaluators: bool) -> list[Check]:
    """The checks of keys that only a YAML config has.

    Args:
        data, evaluators: whether the names in DATASETS go to our loaders and our evaluators.
    """
    register_parts()
    model = cfg.MODEL
    names = [
        (modeling.META_ARCH_REGISTRY, model.META_ARCHITECTURE, "MODEL.META_ARCHITECTURE"),
        (SYNC_GROUP_REGISTRY, model.SYNC_BN.GROUP, "MODEL.SYNC_BN.GROUP"),
    ]
    heads = {"RetinaNet": "RETINANET"}.get(model.META_ARCHITECTURE)
    if model.META_ARCHITECTURE in _HAVE_ROI_HEADS:
        heads = "ROI_HEADS"
        names.append((modeling.BACKBONE_REGISTRY, model.BACKBONE.NAME, "MODEL.BACKBONE.NAME"))
        names.append((modeling.ROI_HEADS_REGISTRY, model.ROI_HEADS.NAME, "MODEL.ROI_HEADS.NAME"))
    checks: list[Check] = [partial(look_up, *name) for name in names]
    checks += [partial(check_minimum, get_value(cfg, k), low, k) for k, low in _MINIMA.items()]
    checks.append(partial(_check_norm, model.RESNETS.NORM, "MODEL.RESNETS.NORM"))
    if training:
        checks += _training_checks(cfg)
    if data:
        checks += [partial(check_choice, get_value(cfg, k), v, k) for k, v in _CHOICES.items()]
        checks.append(partial(_check_input, cfg, training=training))
        checks += dataset_checks(
            cfg.DATASETS.TRAIN if training else (),
            cfg.DATASETS.TEST,
            prepare=partial(prepare_dataset, cfg),
            class_count=(f"MODEL.{heads}.NUM_CLASSES", model[heads].NUM_CLASSES) if heads else None,
        )
    if evaluators:
        checks += [partial(evaluator_type, name) for name in cfg.DATASETS.TEST]
    return checks


def _training_checks(cfg: CfgNode) -> list[Check]:
    sync, source = cfg.MODEL.SYNC_BN, cfg.DATALOADER.PADDED_SAMPLER.SOURCE
    ranks = max(cfg.SOLVER.VIRTUAL_RANKS, 0) or get_world_size()
    checks: list[Check] = [
        partial(sampler_entry, cfg),
        partial(check_choice, source, SOURCES, "DATALOADER.PADDED_SAMPLER.SOURCE"),
        partial(check_batch_size, cfg.SOLVER.IMS_PER_BATCH, ranks),
    ]
    if sync.ENABLED and sync.GROUP == "Contiguous":
        checks.append(partial(check_group_size, sync.GROUP_SIZE, ranks, "MODEL.SYNC_BN.GROUP_SIZE"))
    if cfg.TEST.PRECISE_BN.ENABLED:
        checks += [partial(hook_entry, cfg), partial(check_num_iter, cfg.TEST.PRECISE_BN.NUM_ITER)]
    if cfg.SOLVER.RANK_INVARIANT:
        checks.append(partial(check_invariant_config, cfg))
    return checks


def _check_input(cfg: CfgNode, *, training: bool) -> None:
    """Try the INPUT keys on a blank image, so that no real one gets the blame for them."""
    try:
        with preserved_rng():
            steps = build_augmentation(cfg, is_train=False)
            steps += build_augmentation(cfg, is_train=True) if training else []
            if training and cfg.INPUT.CROP.ENABLED:
                steps.append(T.RandomCrop(cfg.INPUT.CROP.TYPE, cfg.INPUT.CROP.SIZE))
            T.AugmentationList(steps)(T.AugInput(np.zeros((8, 8, 3), np.uint8)))
    except Exception as error:
        raise InputError(
            f"Images cannot be resized or cropped ({describe(error)}). Check INPUT.MIN_SIZE_TRAIN, "
            "its SAMPLING and INPUT.CROP."
        ) from None
    model, mode = cfg.MODEL, cfg.INPUT.FORMAT
    channels = {"L": 1, "I": 1, "F": 1, "RGBA": 4, "CMYK": 4}.get(mode, 3)
    if channels > 1 and {len(model.PIXEL_MEAN), len(model.PIXEL_STD)} - {channels, 1}:
        raise InputError(
            f"INPUT.FORMAT {mode} has {channels} channels. Give MODEL.PIXEL_MEAN and "
            "MODEL.PIXEL_STD that many values."
        )
    if (
        model.PROPOSAL_GENERATOR.NAME == "PrecomputedProposals"
        and not model.LOAD_PROPOSALS
        and model.META_ARCHITECTURE in _HAVE_ROI_HEADS
    ):
        raise InputError("MODEL.PROPOSAL_GENERATOR.NAME needs MODEL.LOAD_PROPOSALS. Or use 'RPN'.")


def _check_norm(name: str, key: str) -> None:
    """Only a wrong case is certain to be a mistake, since a user's backbone may know more names."""
    for known in ("BN", "SyncBN", "FrozenBN", "GN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N"):
        if name != known and str(name).lower() == known.lower():
            raise InputError(f"{key} is {name!r}, which is not a kind of norm. Write {known!r}.")


@contextmanager
def blaming_config(part: str, cfg: Any, section: str) -> Iterator[None]:
    """Turn an error of detectron2's or torch's in building ``part`` into one line.

    Those libraries check a config with asserts and dict look-ups. An error that passed through
    the user's own code keeps its traceback.

    Args:
        section: the part of the config that ``part`` is built from.
    """
    try:
        yield
    except (InputError, torch.distributed.DistError, torch.cuda.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        if any(f.f_globals.get("__name__", "").split(".")[0] not in _LIBRARIES for f, _ in frames):
            raise
        source = traceback.extract_tb(error.__traceback__)[-1].line or ""
        cause = " ".join((describe(error) if str(error) else source).split())[:300].rstrip(".")
        where = some(_suspects(cfg, section, cause), 4) or f"the config's {section} keys"
        raise InputError(f"Cannot build {part} ({cause}). Check {where}.") from error


def _suspects(cfg: Any, section: str, cause: str) -> list[str]:
    """The keys whose values an error mentions, or failing that whose names it mentions."""
    words = set(re.findall(r"-?\w[\w.-]*\w|-?\w", cause))
    values = {key: value for key, value in as_text(cfg).items() if key.startswith(section)}
    telling = words - {"0", "1", "True", "False", "None"}
    by_value = [key for key, value in values.items() if value.strip("'") in telling]
    by_name = [key for key in values if key.rpartition(".")[2].lower() in words]
    both = [key for key in by_value if key in by_name]
    return [f"{key} ({values[key]})" for key in both or by_value or by_name]
