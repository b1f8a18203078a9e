"""The layers that SOLVER.DETERMINISTIC has to refuse."""

from functools import partial

from torch import nn

from ..core.errors import InputError, format_list
from ..core.origin import has_base
from ..core.repeatable.table import NONDETERMINISTIC_LAYERS
from ..migration.moved_names import moved_attribute

__getattr__ = partial(moved_attribute, __name__)


def check_deterministic_model(model: nn.Module) -> None:
    """Refuse a module that has no repeatable CUDA form. The answer is the same on every device."""
    problems = []
    for kind, way_out in NONDETERMINISTIC_LAYERS.items():
        names = [name for name, module in model.named_modules() if has_base(module, kind)]
        if names:
            problems.append(f"{kind} ({format_list(names, 3)}) makes atomic adds. {way_out}")
    if problems:
        raise InputError(
            f"SOLVER.DETERMINISTIC is set, but the backward of {' That of '.join(problems)} "
            "Or unset SOLVER.DETERMINISTIC."
        )
