"""Finding the config keys and modules that would keep a step from being rank-invariant."""

from detectron2.config import CfgNode
from detectron2.modeling.proposal_generator import StandardRPNHead
from detectron2.modeling.roi_heads import (
    FastRCNNConvFCHead,
    FastRCNNOutputLayers,
    MaskRCNNConvUpsampleHead,
)
from torch import nn

from ...compat import stock_sampler_names
from ...core.batch_norm.kinds import BatchNorm, has_base
from ...core.batch_norm.layer import SyncBatchNorm
from ...core.errors import InputError, some
from .parts import TWINS

# The config nodes and keys that name a class with a rank-invariant twin.
TWIN_KEYS = (("", "META_ARCHITECTURE"), ("PROPOSAL_GENERATOR", "NAME"), ("ROI_HEADS", "NAME"))
TWIN_NAMES = {cls.__name__: twin.__name__ for base, twin in TWINS.items() for cls in (base, twin)}

_KNOWN_HEADS = {
    "proposal_generator.rpn_head": StandardRPNHead,
    "roi_heads.box_head": FastRCNNConvFCHead,
    "roi_heads.box_predictor": FastRCNNOutputLayers,
    "roi_heads.mask_head": MaskRCNNConvUpsampleHead,
    "roi_heads.keypoint_head": None,
}


def _refuse(problems: list[str]) -> None:
    if problems:
        raise InputError("\n".join(f"SOLVER.RANK_INVARIANT cannot hold: {p}" for p in problems))


def check_invariant_config(cfg: CfgNode) -> None:
    problems = []
    for node, key in TWIN_KEYS:
        if (name := cfg.MODEL.get(node, cfg.MODEL)[key]) not in TWIN_NAMES:
            problems.append(
                f"{'.'.join(filter(None, ('MODEL', node, key)))} is {name!r}, which has no "
                f"invariant form. These have: {', '.join(cls.__name__ for cls in TWINS)}."
            )
    if cfg.MODEL.KEYPOINT_ON:
        problems.append("MODEL.KEYPOINT_ON is set, and that loss is normalised per rank. Unset it.")
    if not cfg.MODEL.SYNC_BN.ENABLED:
        problems.append("MODEL.SYNC_BN.ENABLED is False. Set it to True.")
    if (group := cfg.MODEL.SYNC_BN.GROUP) != "World":
        problems.append(f"MODEL.SYNC_BN.GROUP is {group!r}. Use 'World'.")
    if (sampler := cfg.DATALOADER.SAMPLER_TRAIN) in stock_sampler_names(cfg):
        problems.append(f"DATALOADER.SAMPLER_TRAIN is {sampler!r}. Use 'PaddedTrainingSampler'.")
    _refuse(problems)


def check_invariant_model(model: nn.Module) -> None:
    modules = dict(model.named_modules())
    problems = [
        f"{name or 'the model'} is a {type(modules.get(name)).__name__}, with no invariant form."
        for name in ("", "proposal_generator", "roi_heads")
        if type(modules.get(name)) not in TWINS.values()
    ]
    problems += [
        f"{name} is a {type(modules[name]).__name__}, which is not known to be invariant. "
        + (f"Use {known.__name__}." if known else "Leave it out.")
        for name, known in _KNOWN_HEADS.items()
        if name in modules and type(modules[name]) is not known
    ]
    if getattr(modules.get("roi_heads.box_predictor"), "use_fed_loss", False):
        problems.append("USE_FED_LOSS draws its classes from each rank's own labels. Unset it.")
    if local := [
        name
        for name, m in modules.items()
        if isinstance(m, BatchNorm) and not (isinstance(m, SyncBatchNorm) and m._group.is_world())
    ]:
        problems.append(
            f"{some(local, 3)} are local BN layers, or sync over a subgroup. Set their NORM key to "
            "'SyncBN', 'FrozenBN' or 'GN' in place of 'BN'."
        )
    if noisy := [
        name
        for name, m in modules.items()
        if has_base(m, "_DropoutNd", "DropPath", "StochasticDepth")
        and vars(m).get("p", vars(m).get("drop_prob", 1))
    ]:
        problems.append(f"{some(noisy, 3)} drop activations at random. Set their rates to 0.")
    _refuse(problems)
