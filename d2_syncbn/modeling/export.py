"""Rewriting a trained model's weights and config so that stock detectron2 can load them."""

import re
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.modeling.roi_heads import Res5ROIHeads
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn

from ..core.errors import InputError
from ..core.origin import has_base
from ..extensions import extended_defaults, extensions_of

_BUILT_IN = re.compile(r"(coco|keypoints_coco|lvis|cityscapes|voc|ade20k)_[\w.]+")
_SYNCED = ("SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")
_STOCK_CLASSES = {"Res5ROIHeadsExtraNorm": Res5ROIHeads}
_NORM = "roi_heads.res5.norm."
_MASK = "roi_heads.mask_head."


def stock_weights(model: nn.Module) -> tuple[dict[str, Tensor], int | None]:
    """The model's tensors without the extra norm after res5, which is folded into what follows.

    Returns:
        The tensors, and the mask head's new width if folding added a convolution to it.
    """
    state = {key: value.detach().cpu() for key, value in model.state_dict().items()}
    heads: Any = getattr(model, "roi_heads", None)
    norm = getattr(getattr(heads, "res5", None), "norm", None)
    if norm is None:
        return state, None
    if getattr(norm, "running_var", None) is None:
        raise InputError(
            f"The extra norm after res5 is a {type(norm).__name__}, which depends on each image "
            "and cannot be folded into other layers. Train with a BN norm or with Res5ROIHeads."
        )
    weight = state[_NORM + "weight"].double()
    bias = state[_NORM + "bias"].double()
    mean = state[_NORM + "running_mean"].double()
    variance = state[_NORM + "running_var"].double()
    scale = weight / (variance + norm.eps).sqrt()
    shift = bias - mean * scale
    state = {key: value for key, value in state.items() if not key.startswith(_NORM)}
    for layer in ("cls_score", "bbox_pred"):  # the pooling before them is linear
        key = f"roi_heads.box_predictor.{layer}."
        matrix = state[key + "weight"].double()
        state[key + "weight"] = (matrix * scale).float()
        state[key + "bias"] = (state[key + "bias"] + matrix @ shift).float()
    mask_width = None
    if any(key.startswith(_MASK) for key in state):
        mask_width = _fold_into_mask_head(state, scale, shift)
    return state, mask_width


def _fold_into_mask_head(state: dict[str, Tensor], scale: Tensor, shift: Tensor) -> int:
    """Fold the norm into the head's 2x2 deconvolution, and return the head's new width.

    The shift adds another constant at each of the four output positions, which one bias cannot
    hold. So a new convolution computes all four positions as channels, each with its own bias, and
    the deconvolution only puts them in place. The ReLU between the two changes nothing, since one
    follows anyway.
    """
    if _MASK + "deconv.weight" not in state or _MASK + "mask_fcn1.weight" in state:
        raise InputError(
            "The extra norm after res5 cannot be folded into a mask head whose first layer pads "
            "its input. Train with MODEL.ROI_MASK_HEAD.NUM_CONV 0, or with Res5ROIHeads."
        )
    deconv = state[_MASK + "deconv.weight"].double()  # inputs, outputs, 2, 2
    inputs, outputs = deconv.shape[:2]
    width = 4 * outputs
    matrix = deconv.flatten(1).T
    conv = torch.zeros(width, inputs, 3, 3)
    conv[:, :, 1, 1] = matrix * scale
    bias = state[_MASK + "deconv.bias"].repeat_interleave(4) + matrix @ shift
    placing = torch.zeros(width, width, 2, 2)
    placing[:, :outputs] = torch.eye(width).view(width, outputs, 2, 2)
    predictor = state[_MASK + "predictor.weight"]
    state[_MASK + "mask_fcn1.weight"] = conv
    state[_MASK + "mask_fcn1.bias"] = bias.float()
    state[_MASK + "deconv.weight"] = placing
    state[_MASK + "deconv.bias"] = torch.zeros(width)
    state[_MASK + "predictor.weight"] = nn.functional.pad(predictor, (0, 0, 0, 0, 0, 3 * outputs))
    return width


def _plain_norm(model: nn.Module, is_dense_head: bool) -> str:
    """Newer versions of detectron2 give a RetinaNet head with "BN" statistics for each level."""
    has_levels = any(has_base(module, "CycleBatchNormList") for module in model.modules())
    return "FrozenBN" if is_dense_head and not has_levels else "BN"


def stock_yaml_config(cfg: CfgNode, model: nn.Module, mask_width: int | None) -> dict[str, Any]:
    """The settings of ``cfg`` that differ from detectron2's defaults, less our additions."""
    defaults = extended_defaults(extensions_of(cfg))
    cfg = cfg.clone()
    cfg.defrost()
    cfg.OUTPUT_DIR = defaults.OUTPUT_DIR
    cfg.DATALOADER.SAMPLER_TRAIN = "TrainingSampler"
    for use in ("TRAIN", "TEST"):
        names = (name for name in cfg.DATASETS[use] if name in DatasetCatalog)
        cfg.DATASETS[use] = tuple(name for name in names if _BUILT_IN.fullmatch(name))
    if mask_width is not None:
        cfg.MODEL.ROI_MASK_HEAD.update(NUM_CONV=1, CONV_DIM=mask_width, NORM="")

    def changes(node: CfgNode, default: CfgNode, parent: str) -> dict[str, Any]:
        result = {}
        keys = node if default.is_new_allowed() else default
        for key in keys:
            value = node[key]
            if isinstance(value, CfgNode):
                value = changes(value, default.get(key, CfgNode(new_allowed=True)), key)
            elif "NORM" in key and (value in _SYNCED or value == "BN"):
                value = _plain_norm(model, parent == "RETINANET")
            elif key == "NAME" and value in _STOCK_CLASSES:
                value = _STOCK_CLASSES[value].__name__
            if value != {} and value != default.get(key):
                result[key] = value
        return result

    return {**changes(cfg, defaults, ""), "VERSION": cfg.VERSION}


def stock_lazy_model(cfg: DictConfig, model: nn.Module, mask_width: int | None) -> dict[str, Any]:
    """The ``model`` of a LazyConfig, with its references resolved and without our classes."""

    def rewrite(value: Any, key: str, owner: str) -> Any:
        if isinstance(value, list):
            return [rewrite(item, key, owner) for item in value]
        if not isinstance(value, dict):
            is_synced = value in _SYNCED or "SyncBatchNorm" in getattr(value, "__name__", "")
            is_bn = "norm" in key and (is_synced or value == "BN")
            return _plain_norm(model, owner == "RetinaNetHead") if is_bn else value
        target = value.get("_target_", "")
        name = getattr(target, "__name__", str(target)).rpartition(".")[2]
        value = {key: rewrite(item, key, name) for key, item in value.items()}
        if name in _STOCK_CLASSES:
            value["_target_"] = _STOCK_CLASSES[name]
            value.pop("norm", None)  # it has been folded into the layers after it
        if key == "mask_head" and mask_width is not None:
            value |= {"conv_dims": [mask_width] * 2, "conv_norm": ""}
        return value

    return rewrite(OmegaConf.to_container(cfg.model, resolve=True), "model", "")
