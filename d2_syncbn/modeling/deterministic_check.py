"""Refusing, by name, the modules whose CUDA kernels cannot give the same bits twice.

torch raises when it reaches such a kernel of its own, but that is in a training step and names no
module. detectron2's compiled operators do not raise at all.
"""

from collections import defaultdict

from torch import nn

from ..core.batch_norm.kinds import has_base
from ..core.errors import InputError, some

_ATOMIC = "its backward makes atomic adds."
_REPLACE = f"{_ATOMIC} Replace it."
_PIXEL_LOSS = "torch's mean cross-entropy over pixels makes atomic adds."

# Classes are matched by name, since importing detectron2's projects would register their parts.
_ALWAYS = {
    ("DeformConv", "ModulatedDeformConv", "DeformConv2d"): (
        f"{_ATOMIC} Set every entry of MODEL.RESNETS.DEFORM_ON_PER_STAGE to False."
    ),
    ("RoIPool", "PSRoIPool", "PSRoIAlign"): f"{_ATOMIC} Set POOLER_TYPE to 'ROIAlignV2'.",
    ("ROIAlignRotated",): f"{_ATOMIC} Use upright boxes and POOLER_TYPE 'ROIAlignV2'.",
    ("SemSegFPNHead",): f"{_PIXEL_LOSS} Train without this head.",
    ("PointRendMaskHead", "PointRendSemSegHead"): (
        "the backward of grid_sample makes atomic adds. Use a head without PointRend."
    ),
    # From the documentation of torch.use_deterministic_algorithms.
    ("AvgPool3d", "MaxPool3d", "AdaptiveMaxPool2d"): _REPLACE,
    ("FractionalMaxPool2d", "FractionalMaxPool3d", "_ReflectionPadNd", "CTCLoss"): _REPLACE,
    ("_MaxUnpoolNd",): "its writes can collide. Replace it.",
}


def check_deterministic_model(model: nn.Module) -> None:
    found = defaultdict(list)
    for name, module in model.named_modules():
        if problem := _problem_of(module):
            found[type(module).__name__, problem].append(name or "the model")
    if found:
        listed = " ".join(
            f"{kind} ({some(names, 3)}): {problem}" for (kind, problem), names in found.items()
        )
        raise InputError(
            f"SOLVER.DETERMINISTIC is set, but some modules have no repeatable CUDA form. {listed} "
            "Or unset SOLVER.DETERMINISTIC."
        )


def _problem_of(module: nn.Module) -> str | None:
    if isinstance(module, nn.AdaptiveAvgPool2d | nn.AdaptiveAvgPool3d):
        sizes = module.output_size
        is_global = sizes == 1 or (isinstance(sizes, tuple | list) and set(sizes) == {1})
        # torch computes global pooling as a mean.
        return None if is_global else f"{_ATOMIC} Use an output size of 1, or a fixed kernel."
    if isinstance(module, nn.Upsample) and module.mode in ("linear", "bicubic", "trilinear"):
        return f"{_ATOMIC} Use the mode 'nearest' or 'bilinear'."
    if getattr(module, "padding_mode", None) == "reflect":
        return "the backward of reflection padding makes atomic adds. Pad with zeros."
    is_deeplab = has_base(module, "DeepLabV3Head", "DeepLabV3PlusHead")
    if is_deeplab and isinstance(getattr(module, "loss", None), nn.CrossEntropyLoss):
        return f"{_PIXEL_LOSS} Set MODEL.SEM_SEG_HEAD.LOSS_TYPE to 'hard_pixel_mining'."
    return next((text for names, text in _ALWAYS.items() if has_base(module, *names)), None)
