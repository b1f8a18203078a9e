"""The one order in which the ranks' values are added.

Floating-point addition is not associative, so every sum follows one binary tree over the ranks. For
five ranks that is ((0 + 1) + (2 + 3)) + 4. The order is the same for each element, so a result
depends neither on where the ranks run nor on how their tensors are cut into messages.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Combine = Callable[[Tensor, Tensor], Tensor]

COMBINE: dict[str, Combine] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def reduce_rows(rows: Sequence[Tensor], combine: Combine = torch.add) -> Tensor:
    """Combine one row for each rank. The result of a single row is that row itself."""
    if len(rows) == 1:
        return rows[0]
    # The left half has the largest power of two of ranks that leaves some for the right.
    middle = 2 ** ((len(rows) - 1).bit_length() - 1)
    return combine(reduce_rows(rows[:middle], combine), reduce_rows(rows[middle:], combine))


def reduced(rows: Tensor | Sequence[Tensor], op: str) -> Tensor:
    """``op`` of one row for each rank."""
    total = reduce_rows(list(rows), COMBINE[op])
    if op != "AVG":
        return total
    is_integer = not (total.is_floating_point() or total.is_complex())
    return total.div(len(rows), rounding_mode="trunc") if is_integer else mean_of(total, len(rows))


def mean_of(total: Tensor, count: int, out: Tensor | None = None) -> Tensor:
    """The mean, with the same bits on the CPU and on a GPU.

    A GPU divides by multiplying with the reciprocal, so both do that. Adding zero turns -0.0 into
    0.0, so that it makes no difference whether a rank without a gradient adds zeros or nothing.
    """
    if total.is_cpu and total.element_size() == 2:  # the CPU would round the factor to that type
        mean = mean_of(total.float(), count)
        return mean.to(total.dtype) if out is None else out.copy_(mean)
    return torch.add(total.new_zeros(()), total, alpha=1 / count, out=out)
