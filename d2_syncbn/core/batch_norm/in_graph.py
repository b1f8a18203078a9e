"""Synchronised BN for ``torch.compile(fullgraph=True)``, which allows no graph break."""

from functools import cache
from typing import Any, Sequence  # noqa: UP035 (torch 2.4 knows only this Sequence)

import torch
from torch import Tensor

from ..comm.collectives import sum_over, world_state
from .functions import per_channel
from .moments import stats_dtype, values_per_channel
from .paths import PORTABLE, Ranks
from .portable import Local, RunningStats


@torch.compiler.assume_constant_result
def is_required() -> bool:
    """Whether the code that is being compiled was given ``fullgraph=True``.

    Call it through this module: torch 2.4 stores the result in the caller's global of this name.
    """
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        required = bool(InstructionTranslator.current_tx().one_graph)
        if required:
            _keep_order_of_sums()
    except (ImportError, AttributeError):  # this torch has other private names, so break the graph
        return False
    return required


@cache
def _keep_order_of_sums() -> None:
    """The compiler must not drop, repeat or reorder a sum, whatever the shapes on a rank are."""
    if torch.__version__ >= "2.5":  # older versions cannot order the effects of a backward
        from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

        _register_effectful_op(torch.ops.d2_syncbn.group_sum.default, _EffectType.ORDERED)


@torch.library.custom_op("d2_syncbn::group_sum", mutates_args=())
def _group_sum(values: Tensor, ranks: Sequence[int]) -> Tensor:
    return sum_over(values.clone(), world_state().groups[tuple(ranks)] if ranks else None)


def _keep_ranks(ctx: Any, inputs: tuple[Tensor, Sequence[int]], output: Tensor) -> None:
    ctx.ranks = inputs[1]


_group_sum.register_fake(lambda values, ranks: torch.empty_like(values))
_group_sum.register_autograd(
    lambda ctx, grad: (_group_sum(grad, ctx.ranks), None), setup_context=_keep_ranks
)


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rank_weight: int,
    ranks: Ranks,
    running: RunningStats | None,
) -> Tensor:
    """The training forward in operators that the compiler differentiates and fuses itself."""
    dtype = stats_dtype(x)
    dims = [0, *range(2, x.dim())]
    values = values_per_channel(x)
    mean = x.sum(dims, dtype=dtype) / max(values, 1)
    var = (x - per_channel(mean, x)).square().sum(dims) / max(values, 1)
    local = Local(values, rank_weight, mean.double(), var.double())
    sums = _group_sum(PORTABLE.message(local), list(ranks or ()))
    with torch.no_grad():
        PORTABLE.finish(local, sums, dtype, running)
    mean, var, _ = PORTABLE.finish(local, sums, dtype, None)
    scale = (var + eps).rsqrt() * (1 if weight is None else weight)
    y = (x - per_channel(mean, x)) * per_channel(scale, x)
    return (y if bias is None else y + per_channel(bias, x)).to(x.dtype)
