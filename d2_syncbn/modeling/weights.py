"""Translating ResNets from MoCo, torchvision, timm and Hugging Face to detectron2's names."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from detectron2.config import get_cfg
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_resnet_backbone
from torch import Tensor

from ..core.errors import InputError, format_list
from ..trust.pickles import load_torch

_ANCHOR = "layer1.0.conv1.weight"
_DEPTHS = {
    (False, 2, 2, 2, 2): 18,
    (False, 3, 4, 6, 3): 34,
    (True, 3, 4, 6, 3): 50,
    (True, 3, 4, 23, 3): 101,
    (True, 3, 8, 36, 3): 152,
}
AUTHOR = "d2_syncbn"
SETTINGS_KEY = "d2_syncbn_settings"  # the entry of a converted file that holds its settings
STRIDE_KEY = "MODEL.RESNETS.STRIDE_IN_1X1"
USUAL_SETTINGS: dict[str, Any] = {
    STRIDE_KEY: False,
    "MODEL.PIXEL_MEAN": [123.675, 116.28, 103.53],
    "MODEL.PIXEL_STD": [58.395, 57.12, 57.375],
    "INPUT.FORMAT": "RGB",
}
# From the names of Hugging Face's own ResNet to torchvision's. It counts from 0.
_HUGGING_FACE_NAMES: dict[str, Any] = {
    r"embedder\.embedder\.convolution": "conv1",
    r"embedder\.embedder\.normalization": "bn1",
    r"encoder\.stages\.(\d)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}


@dataclass
class ConvertedWeights:
    tensors: dict[str, Tensor]  # by their names in detectron2's ResNet
    prefix: str  # what was stripped from the source's keys
    settings: dict[str, Any]  # the config values that the weights need
    assumed: str  # the architecture that was assumed, if the source names none


def convert_weights(
    source: str, prefix: str | None = None, *, trust: bool = False
) -> ConvertedWeights:
    """Convert a file or a Hugging Face model. It fails unless the whole backbone is filled."""
    path = _locate(source)
    content = _read(path, trust)
    card = _model_card(path)
    named = _named_architecture(content, card)
    _check_plain(source, named or os.path.basename(source))
    state = {_torchvision_name(key): value for key, value in _flatten(content).items()}
    prefix = _find_prefix(state) if prefix is None else prefix
    own = {k[len(prefix) :]: v for k, v in state.items() if k.startswith(prefix)}
    if _ANCHOR not in own:
        raise InputError(f"There is no {prefix}{_ANCHOR}. Leave out --prefix to have it found.")
    tensors = {
        _rename(key): value
        for key, value in own.items()
        if re.match(r"(conv1|bn1|layer\d)\.", key) and not key.endswith("num_batches_tracked")
    }
    settings = _architecture(own) | USUAL_SETTINGS | _settings_of_card(card, path)
    _check_filled(tensors, settings)
    family = "ResNeXt" if settings["MODEL.RESNETS.NUM_GROUPS"] > 1 else "ResNet"
    assumed = "" if named else f"{family}-{settings['MODEL.RESNETS.DEPTH']}"
    return ConvertedWeights({k: v.float() for k, v in tensors.items()}, prefix, settings, assumed)


def _optional(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        name = module.partition(".")[0]
        raise InputError(f"This source needs {name}. Run `pip install {name}`.") from None


def _locate(source: str) -> str:
    """The path of the weights. Those of a Hugging Face model get its config.json beside them."""
    if os.path.isfile(source):
        return source
    is_file_name = source.endswith((".pth", ".pt", ".tar", ".safetensors", ".bin", ".ckpt"))
    if is_file_name or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise InputError(f"{source} is not a file. Give one, or a name like timm/resnet50.a1_in1k.")
    _check_plain(source, os.path.basename(source))
    download = _optional("huggingface_hub").hf_hub_download
    try:
        if "model_type" in _model_card(download(source, "config.json")):
            download(source, "preprocessor_config.json")
        return download(source, "model.safetensors")
    except Exception as error:
        raise InputError(
            f"{source} is not a file, and Hugging Face did not give it ({error}). Check the name, "
            "or download the weights and give their path."
        ) from None


def _json_beside(path: str, name: str) -> dict[str, Any]:
    file = Path(path).with_name(name)
    if not file.is_file():
        return {}
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{file} cannot be read ({error}). Fix it, or move it away.") from None
    return content if isinstance(content, dict) else {}


def _model_card(path: str) -> dict[str, Any]:
    """The config.json that timm and Hugging Face keep beside the weights, if there is one."""
    card = _json_beside(path, "config.json")
    if card.get("model_type") == "resnet":
        return {"architecture": "resnet", **card}
    return card if "architecture" in card else {}


def _settings_of_card(card: Mapping[str, Any], path: str) -> dict[str, Any]:
    if card.get("downsample_in_first_stage") or card.get("hidden_act", "relu") != "relu":
        raise InputError(
            f"{path} strides in its first stage or has another activation than ReLU, unlike "
            "detectron2's ResNet. Use a plain ResNet or ResNeXt."
        )
    settings: dict[str, Any] = {STRIDE_KEY: bool(card.get("downsample_in_bottleneck"))}
    of_images = _json_beside(path, "preprocessor_config.json") if card else {}
    for name in ("mean", "std"):
        values = card.get("pretrained_cfg", {}).get(name) or of_images.get(f"image_{name}")
        if values:
            settings[f"MODEL.PIXEL_{name.upper()}"] = [round(255 * value, 3) for value in values]
    return settings


def _torchvision_name(key: str) -> str:
    for pattern, name in _HUGGING_FACE_NAMES.items():
        key = re.sub(pattern, name, key)
    return key


def _named_architecture(content: Any, card: Mapping[str, Any]) -> str:
    """The training scripts of timm and MoCo save that name as "arch"."""
    saved = content.get("arch") if isinstance(content, Mapping) else None
    return saved if isinstance(saved, str) else str(card.get("architecture", ""))


def _check_plain(source: str, name: str) -> None:
    if re.search(r"res(net|next)(aa|blur)", name.lower()):
        raise InputError(
            f"{source} is {name}, which is anti-aliased: it pools where detectron2's ResNet "
            "strides, although the names of its weights fit. Use a plain ResNet or ResNeXt."
        )


def _read(path: str, trust: bool) -> Any:
    load = _optional("safetensors.torch").load_file if path.endswith(".safetensors") else None
    try:
        if load is not None:
            return load(path)
        return load_torch(path, trust=trust)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read ({error}). Download it again.") from None


def _flatten(value: Any, path: str = "") -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {path[:-1]: value}
    if not isinstance(value, Mapping):
        return {}
    tensors: dict[str, Tensor] = {}
    for key, item in value.items():
        tensors |= _flatten(item, f"{path}{key}.")
    return tensors


def _find_prefix(state: Mapping[str, Tensor]) -> str:
    prefixes = [key[: -len(_ANCHOR)] for key in state if key.endswith(_ANCHOR)]
    # MoCo transfers its query encoder, not the moving average of it.
    chosen = [p for p in prefixes if not re.search("encoder_k|momentum_encoder", p)] or prefixes
    if not chosen:
        raise InputError(
            f"No key ends in {_ANCHOR}, so this is not a torchvision-style ResNet. Its keys are "
            f"{format_list(state) or 'none'}."
        )
    if len(chosen) > 1:
        raise InputError(f"There are several ResNets. Choose with --prefix: {format_list(chosen)}")
    return chosen[0]


def _rename(key: str) -> str:
    key = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", key)
    key = key if key.startswith("res") else f"stem.{key}"
    key = re.sub(r"\.bn(\d)\.", r".conv\1.norm.", key)
    return key.replace("downsample.0.", "shortcut.").replace("downsample.1.", "shortcut.norm.")


def _architecture(state: Mapping[str, Tensor]) -> dict[str, Any]:
    bottleneck = "layer1.0.conv3.weight" in state
    blocks = [
        len({key.split(".")[1] for key in state if key.startswith(f"layer{stage}.")})
        for stage in range(1, 5)
    ]
    depth = _DEPTHS.get((bottleneck, *blocks))  # type: ignore[arg-type]
    if depth is None or "layer1.0.conv2.weight" not in state:
        raise InputError(
            f"The stages have {blocks} blocks, which is not a whole ResNet-18, 34, 50, 101 or 152."
        )
    width, per_group = state["layer1.0.conv2.weight"].shape[:2]
    last = state["layer1.0.conv3.weight" if bottleneck else "layer1.0.conv2.weight"]
    return {
        "MODEL.RESNETS.DEPTH": depth,
        "MODEL.RESNETS.STEM_OUT_CHANNELS": state[_ANCHOR].shape[1],
        "MODEL.RESNETS.RES2_OUT_CHANNELS": last.shape[0],
        "MODEL.RESNETS.NUM_GROUPS": width // per_group,
        "MODEL.RESNETS.WIDTH_PER_GROUP": per_group,
    }


def _check_filled(tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> None:
    cfg = get_cfg()
    cfg.merge_from_list([part for setting in settings.items() for part in setting])
    cfg.MODEL.RESNETS.OUT_FEATURES = ["res5"]
    with torch.device("meta"):
        wanted = build_resnet_backbone(cfg, ShapeSpec(channels=3)).state_dict()
    faults = {
        "missing": [key for key in wanted if key not in tensors],
        "not in it": [key for key in tensors if key not in wanted],
        "of another shape": [k for k, v in tensors.items() if wanted.get(k, v).shape != v.shape],
    }
    found = "; ".join(f"{name}: {format_list(keys)}" for name, keys in faults.items() if keys)
    if found:
        raise InputError(
            f"The weights do not fill detectron2's ResNet-{settings['MODEL.RESNETS.DEPTH']} "
            f"({found}). Use a plain ResNet or ResNeXt, with no deep stem or attention."
        )
