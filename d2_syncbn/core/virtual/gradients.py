"""The mean of the virtual ranks' gradients, added in an order that no process count changes.

The sums follow the exact backend's tree over the ranks, as DDP's do where ranks are processes. A
process adds its own subtrees as their gradients arrive. Then, one bucket at a time and while the
backward goes on, the processes exchange shards, finish the tree for their shard, and gather the
results. With one subtree a process, that sends the same bytes as a ring all-reduce.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..comm.collectives import all_reduce_host, gather_into, get_rank
from ..errors import InputError
from ..exact.processes import fastest_group
from ..exact.tree import Span, halves, mean_of, tree_total

_BUCKET_BYTES = 25 << 20
# Each gradient starts at a multiple of this many values.
# A GPU sums a misaligned tensor in another order, which would change a gradient's norm.
_ALIGNMENT = 64


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _subtrees(span: Span, hosted: range) -> list[Span]:
    """The largest subtrees of ``span`` that have only hosted ranks."""
    start, stop = span
    if stop <= hosted.start or hosted.stop <= start:
        return []
    if hosted.start <= start and stop <= hosted.stop:
        return [span]
    return [subtree for half in halves(span) for subtree in _subtrees(half, hosted)]


def _family(span: Span) -> Iterator[tuple[Span, tuple[Span, Span]]]:
    """Each node below ``span``, with its sibling and its parent."""
    start, stop = span
    if stop - start > 1:
        left, right = halves(span)
        yield left, (right, span)
        yield right, (left, span)
        yield from _family(left)
        yield from _family(right)


@dataclass
class _Bucket:
    like: Tensor
    offsets: dict[int, int] = field(default_factory=dict)  # by parameter number
    size: int = 0
    missing: int = 0  # how many subtree sums have yet to be copied in
    rows: Any = None  # one for each subtree, kept in case the bucket has to be sent again
    received: Any = None  # the shards of all subtrees, and later the mean
    work: Any = None


class GradientSum:
    """The gradients of one backward. Every process must build it and call `finish`.

    Attributes:
        ready: how many of the first buckets are complete in this process.
        sent: how many of them have been sent.
        has_unused: whether there is a parameter that no hosted rank used.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], layout: Sequence[range]) -> None:
        self._parameters = parameters
        self._count = layout[-1].stop
        self._processes = len(layout)
        self._all_subtrees = [_subtrees((0, self._count), hosted) for hosted in layout]
        self._subtrees = self._all_subtrees[get_rank()]
        self._family = {node: kin for root in self._subtrees for node, kin in _family(root)}
        self._partial: dict[tuple[int, Span], Tensor | None] = {}
        self._waiting = {rank: set(range(len(parameters))) for rank in layout[get_rank()]}
        self._unused = set(range(len(parameters)))
        self._buckets = self._make_buckets() if len(layout) > 1 else []
        self._bucket_of = {n: bucket for bucket in self._buckets for n in bucket.offsets}
        self.ready = 0
        self.sent = 0

    @property
    def has_unused(self) -> bool:
        return bool(self._unused)

    def _make_buckets(self) -> list[_Bucket]:
        """Last parameters first, which is roughly the order in which gradients arrive."""
        buckets: list[_Bucket] = []
        filling: dict[Any, _Bucket] = {}
        for number, parameter in reversed(list(enumerate(self._parameters))):
            kind = parameter.dtype, parameter.device
            bucket = filling.get(kind)
            if bucket is None or bucket.size * parameter.element_size() >= _BUCKET_BYTES:
                bucket = _Bucket(parameter)
                buckets.append(bucket)
                filling[kind] = bucket
            bucket.offsets[number] = bucket.size
            bucket.size += _round_up(parameter.numel(), _ALIGNMENT)
            bucket.missing += len(self._subtrees)
        return buckets

    def add(self, rank: int, number: int, gradient: Tensor | None) -> bool:
        """Take over a rank's gradient of a parameter, and tell if another bucket became ready."""
        if number not in self._waiting[rank]:
            raise InputError(
                "A parameter got a second gradient from one virtual rank. Do not call backward in "
                "loss_fn, and pass use_reentrant=False to torch.utils.checkpoint."
            )
        self._waiting[rank].remove(number)
        if gradient is not None:
            if gradient.layout is not torch.strided:
                raise InputError("Virtual ranks cannot add sparse gradients. Pass sparse=False.")
            self._unused.discard(number)
        # Climb the tree for as long as the sibling's sum has arrived.
        span = rank, rank + 1
        while span in self._family and (number, self._family[span][0]) in self._partial:
            sibling, span = self._family[span]
            other = self._partial.pop((number, sibling))
            if other is not None:  # not in place, as it can be a view of a paused rank's gradient
                gradient = other if gradient is None else other + gradient
        if span in self._family or not self._buckets:
            self._partial[number, span] = gradient
            return False
        bucket = self._bucket_of[number]
        before = self.ready
        place = self._view(number, self._rows(bucket), self._subtrees.index(span))
        if gradient is None:
            place.zero_()
        else:
            place.copy_(gradient)
        bucket.missing -= 1
        while self.ready < len(self._buckets) and not self._buckets[self.ready].missing:
            self.ready += 1
        return self.ready > before

    def add_unused(self, rank: int) -> None:
        """Call this when a rank's backward has ended."""
        for number in sorted(self._waiting[rank]):
            self.add(rank, number, None)

    def _rows(self, bucket: _Bucket) -> Tensor:
        if bucket.rows is None:
            width = _round_up(bucket.size, self._processes)
            bucket.rows = bucket.like.new_empty(len(self._subtrees), width)
        return bucket.rows

    def _view(self, number: int, rows: Tensor, row: int = 0) -> Tensor:
        """A parameter's part of a bucket's row, laid out as autograd would lay out its gradient."""
        like: Tensor = self._parameters[number]
        if not like.is_contiguous():
            like = torch.empty_like(like, device="meta")
        offset = row * rows.shape[1] + self._bucket_of[number].offsets[number]
        return rows.as_strided(like.shape, like.stride(), offset)

    def send_next(self) -> None:
        """Start the exchange of the next bucket, complete or not. Every process must call this."""
        bucket = self._buckets[self.sent]
        rows = self._rows(bucket)
        counts = [len(subtrees) for subtrees in self._all_subtrees]
        outgoing = rows.view(len(rows), self._processes, -1).transpose(0, 1).flatten(0, 1)
        bucket.received = outgoing.new_empty(sum(counts), outgoing.shape[1])
        sizes = counts, [len(rows)] * self._processes
        bucket.work = dist.all_to_all_single(
            bucket.received, outgoing.contiguous(), *sizes, fastest_group(rows), async_op=True
        )
        if self.sent:  # finish the bucket before this one, which has had time to arrive
            self._add_and_gather(self._buckets[self.sent - 1])
        self.sent += 1

    def send_again(self) -> None:
        """Start over, since some process has sent a bucket that was not complete."""
        for bucket in self._buckets[: self.sent]:
            bucket.work.wait()
        self.sent = 0

    def _add_and_gather(self, bucket: _Bucket) -> None:
        bucket.work.wait()
        spans = [span for subtrees in self._all_subtrees for span in subtrees]
        total = tree_total((0, self._count), dict(zip(spans, bucket.received)), Tensor.add_)
        shard = mean_of(total, self._count)
        bucket.received = bucket.received[: self._processes].view(1, -1)
        bucket.work = gather_into(bucket.received[0], shard, fastest_group(shard), async_op=True)

    def finish(self, *, any_unused: bool) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """Each parameter that any virtual rank used, with its mean gradient.

        Args:
            any_unused: whether any process `has_unused`.
        """
        if not self._buckets:
            for number, parameter in enumerate(self._parameters):
                total = self._partial.pop((number, (0, self._count)))
                if total is not None:
                    yield parameter, mean_of(total, self._count)
            return
        self._add_and_gather(self._buckets[-1])
        used = [number not in self._unused for number in range(len(self._parameters))]
        if any_unused:
            used = all_reduce_host(torch.tensor(used, dtype=torch.int32)).tolist()
        for bucket in self._buckets:
            bucket.work.wait()
            for number in bucket.offsets:
                if used[number]:
                    yield self._parameters[number], self._view(number, bucket.received)
