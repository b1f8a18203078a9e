"""The one order in which the ranks' values are added.

Floating-point addition is not associative, so every sum follows one binary tree over the ranks. For
five ranks that is ((0 + 1) + (2 + 3)) + 4. The order is the same for each element, so a result
depends neither on where the ranks run nor on how their tensors are cut into messages.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

Span = tuple[int, int]  # a range of ranks, as (start, stop)
Combine = Callable[[Tensor, Tensor], Tensor]


def halves(span: Span) -> tuple[Span, Span]:
    """The left half has the largest power of two of ranks that leaves some for the right."""
    start, stop = span
    exponent = (stop - start - 1).bit_length() - 1
    middle = start + (1 << exponent)
    return (start, middle), (middle, stop)


def tree_total(span: Span, parts: Mapping[Span, Tensor], combine: Combine = torch.add) -> Tensor:
    """Combine ``parts``, which hold the totals of subtrees that cover ``span``."""
    if span in parts:
        return parts[span]
    left, right = halves(span)
    return combine(tree_total(left, parts, combine), tree_total(right, parts, combine))


def reduce_rows(rows: Tensor | Sequence[Tensor], combine: Combine = torch.add) -> Tensor:
    """Combine one row for each rank. The result of a single row is that row itself."""
    parts = {(rank, rank + 1): row for rank, row in enumerate(rows)}
    return tree_total((0, len(parts)), parts, combine)


def mean_of(total: Tensor, count: int, out: Tensor | None = None) -> Tensor:
    """The mean, with the same bits on the CPU and on a GPU.

    A GPU divides by multiplying with the reciprocal, so both do that. Adding zero turns -0.0 into
    0.0, so that it makes no difference whether a rank without a gradient adds zeros or nothing.
    """
    return torch.add(total.new_zeros(()), total, alpha=1 / count, out=out)
