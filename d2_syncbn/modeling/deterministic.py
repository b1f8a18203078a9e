"""The layers that SOLVER.DETERMINISTIC has to refuse."""

from typing import Any

from detectron2.layers import ROIAlign
from torch import nn

from ..core.errors import InputError, some
from ..core.origin import has_base
from ..core.repeatable.table import NO_WAY


def check_deterministic_model(model: nn.Module) -> None:
    """Refuse a module that has no repeatable CUDA form. The answer is the same on every device."""
    problems = []
    for kind, way_out in NO_WAY.items():
        names = [name for name, module in model.named_modules() if has_base(module, kind)]
        if names:
            problems.append(f"{kind} ({some(names, 3)}) makes atomic adds. {way_out}")
    if problems:
        raise InputError(
            f"SOLVER.DETERMINISTIC is set, but the backward of {' That of '.join(problems)} "
            "Or unset SOLVER.DETERMINISTIC."
        )


# Models that format versions 2 to 4 pickled under that key hold this layer and this pre-hook.
DeterministicROIAlign = ROIAlign


def _use_direct_crops(head: nn.Module, args: tuple[Any, ...]) -> None:
    pass
