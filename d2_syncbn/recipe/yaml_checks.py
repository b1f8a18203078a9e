"""The checks of the keys that only a YAML config has."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
from detectron2 import modeling
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.data.detection_utils import build_augmentation

from ..compat import STOCK_SAMPLERS
from ..config import NORMS, check_choice, check_norm, check_num_iter, look_up
from ..core.comm.collectives import get_world_size
from ..core.comm.groups import check_group_size
from ..core.errors import Check, InputError, describe
from ..core.sampling.seeds import preserved_rng
from ..data.train_loader import sampler_entry
from ..modeling.roi_heads import register_roi_heads
from ..precise_bn_hook import HOOK_REGISTRY
from ..samplers import SOURCES, check_batch_size
from ..sync_groups import SYNC_GROUP_REGISTRY
from .project_keys import check_project_keys
from .settings import check_minimum

HAVE_ROI_HEADS = ("GeneralizedRCNN", "PanopticFPN")

_RESNETS = [f"build_{name}_backbone" for name in ("resnet", "resnet_fpn", "retinanet_resnet_fpn")]
_HEADS = ("Res5ROIHeads", "Res5ROIHeadsExtraNorm", "StandardROIHeads", "CascadeROIHeads")
_POOLERS = ("ROIAlign", "ROIAlignV2", "ROIPool", "ROIAlignRotated")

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


def input_checks(cfg: CfgNode, get: Callable[[str], Any], training: bool) -> list[Check]:
    checks: list[Check] = [partial(check_choice, get(k), known, k) for k, known in _CHOICES.items()]
    return [*checks, partial(_check_input, cfg, training=training)]


def yaml_checks(cfg: CfgNode, get: Callable[[str], Any], training: bool) -> list[Check]:
    register_roi_heads()
    model = cfg.MODEL
    registries = {
        "MODEL.META_ARCHITECTURE": modeling.META_ARCH_REGISTRY,
        "MODEL.SYNC_BN.GROUP": SYNC_GROUP_REGISTRY,
    }
    if model.META_ARCHITECTURE in HAVE_ROI_HEADS:
        registries["MODEL.BACKBONE.NAME"] = modeling.BACKBONE_REGISTRY
        registries["MODEL.ROI_HEADS.NAME"] = modeling.ROI_HEADS_REGISTRY
    checks: list[Check] = [
        partial(look_up, registry, get(key), key) for key, registry in registries.items()
    ]
    checks += [partial(check_minimum, get(key), low, key) for key, low in _MINIMA.items()]
    checks.append(partial(_check_resnet_norm, model))
    checks += _stock_part_checks(cfg, get)
    return checks + _training_checks(cfg) if training else checks


def _stock_part_checks(cfg: CfgNode, get: Callable[[str], Any]) -> list[Check]:
    """A project's own backbone or heads may know other values."""
    choices: dict[str, tuple[Any, ...]] = {}
    if cfg.MODEL.BACKBONE.NAME in _RESNETS:
        choices["MODEL.RESNETS.DEPTH"] = (18, 34, 50, 101, 152)
        choices["MODEL.RESNETS.RES5_DILATION"] = (1, 2)
    if cfg.MODEL.ROI_HEADS.NAME in _HEADS and cfg.MODEL.META_ARCHITECTURE in HAVE_ROI_HEADS:
        choices["MODEL.ROI_BOX_HEAD.POOLER_TYPE"] = _POOLERS
    return [partial(check_choice, get(key), known, key) for key, known in choices.items()]


def _training_checks(cfg: CfgNode) -> list[Check]:
    sync = cfg.MODEL.SYNC_BN
    source = cfg.DATALOADER.PADDED_SAMPLER.SOURCE
    ranks = get_world_size()
    precise = cfg.TEST.PRECISE_BN
    checks: list[Check] = [
        partial(sampler_entry, cfg),
        partial(check_project_keys, cfg),
        partial(_check_rate, cfg.SOLVER.BASE_LR),
        partial(check_choice, source, SOURCES, "DATALOADER.PADDED_SAMPLER.SOURCE"),
        partial(check_batch_size, cfg.SOLVER.IMS_PER_BATCH, ranks),
    ]
    if sync.ENABLED and sync.GROUP == "Contiguous":
        checks.append(partial(check_group_size, sync.GROUP_SIZE, ranks, "MODEL.SYNC_BN.GROUP_SIZE"))
    if precise.ENABLED:
        checks.append(partial(look_up, HOOK_REGISTRY, precise.NAME, "TEST.PRECISE_BN.NAME"))
        checks.append(partial(check_num_iter, precise.NUM_ITER))
    return checks


def check_effects(cfg: CfgNode, sampler: str) -> None:
    """``sampler`` is the class that the loader uses. A user's own may read any key."""
    loader = cfg.DATALOADER
    source = loader.PADDED_SAMPLER.SOURCE
    threshold = loader.REPEAT_THRESHOLD
    sync = cfg.MODEL.SYNC_BN
    is_padded = sampler == loader.SAMPLER_TRAIN == "PaddedTrainingSampler"
    is_stock = sampler == loader.SAMPLER_TRAIN and sampler in STOCK_SAMPLERS
    if is_padded and threshold and source != "repeat_factor":
        _refuse("DATALOADER.REPEAT_THRESHOLD", "DATALOADER.PADDED_SAMPLER.SOURCE to repeat_factor")
    if is_padded and not threshold and source == "repeat_factor":
        _refuse("DATALOADER.PADDED_SAMPLER.SOURCE", "DATALOADER.REPEAT_THRESHOLD, such as to 0.1")
    if is_stock and source != "shuffle":
        _refuse("DATALOADER.PADDED_SAMPLER", "DATALOADER.SAMPLER_TRAIN to PaddedTrainingSampler")
    if is_stock and threshold and sampler != "RepeatFactorTrainingSampler":
        _refuse(
            "DATALOADER.REPEAT_THRESHOLD", "DATALOADER.SAMPLER_TRAIN to RepeatFactorTrainingSampler"
        )
    if sync.GROUP_SIZE and sync.GROUP in ("World", "Node"):
        _refuse("MODEL.SYNC_BN.GROUP_SIZE", "MODEL.SYNC_BN.GROUP to Contiguous")


def _refuse(key: str, remedy: str) -> NoReturn:
    raise InputError(f"{key} is set, and would have no effect. Set {remedy}, or remove it.")


def _check_rate(rate: float) -> None:
    if rate < 0:
        raise InputError(f"SOLVER.BASE_LR is {rate}. Use a rate of 0 or more, such as 0.02.")


def check_test_augmentation(cfg: CfgNode) -> None:
    model = cfg.MODEL
    is_rcnn = model.META_ARCHITECTURE == "GeneralizedRCNN"
    if not is_rcnn or model.KEYPOINT_ON or model.LOAD_PROPOSALS or cfg.SOLVER.PARALLEL == "FSDP":
        raise InputError(
            "TEST.AUG.ENABLED needs a GeneralizedRCNN without keypoints, precomputed proposals or "
            "FSDP. Turn it off. After a run under FSDP, use it with --eval-only."
        )


def _check_input(cfg: CfgNode, *, training: bool) -> None:
    """Try the INPUT keys on a blank image, so that no real one gets the blame for them."""
    try:
        with preserved_rng():
            steps = build_augmentation(cfg, is_train=False)
            if training:
                steps += build_augmentation(cfg, is_train=True)
            if training and cfg.INPUT.CROP.ENABLED:
                steps.append(T.RandomCrop(cfg.INPUT.CROP.TYPE, cfg.INPUT.CROP.SIZE))
            blank = T.AugInput(np.zeros((8, 8, 3), np.uint8))
            T.AugmentationList(steps)(blank)
    except Exception as error:
        raise InputError(
            f"Images cannot be resized or cropped ({describe(error)}). Check INPUT.MIN_SIZE_TRAIN, "
            "its SAMPLING and INPUT.CROP."
        ) from None
    model = cfg.MODEL
    mode = cfg.INPUT.FORMAT
    channels = {"L": 1, "I": 1, "F": 1, "RGBA": 4, "CMYK": 4}.get(mode, 3)
    if channels > 1 and {len(model.PIXEL_MEAN), len(model.PIXEL_STD)} - {channels, 1}:
        raise InputError(
            f"INPUT.FORMAT {mode} has {channels} channels. Give MODEL.PIXEL_MEAN and "
            "MODEL.PIXEL_STD that many values."
        )
    if (
        model.PROPOSAL_GENERATOR.NAME == "PrecomputedProposals"
        and not model.LOAD_PROPOSALS
        and model.META_ARCHITECTURE in HAVE_ROI_HEADS
    ):
        raise InputError("'PrecomputedProposals' needs MODEL.LOAD_PROPOSALS. Set it, or use 'RPN'.")


def _check_resnet_norm(model: CfgNode) -> None:
    """A user's backbone may know more names, so there only a wrong case is a certain mistake."""
    key = "MODEL.RESNETS.NORM"
    name = model.RESNETS.NORM
    for known in NORMS:
        if name != known and str(name).lower() == known.lower():
            raise InputError(f"{key} is {name!r}, which is not a kind of norm. Write {known!r}.")
    if model.BACKBONE.NAME in _RESNETS:
        check_norm(name, key)
