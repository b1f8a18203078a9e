"""The mean of the virtual ranks' gradients, added in an order that no process count changes.

Floating-point addition is not associative, so all sums follow one binary tree over the ranks. A
process adds its own subtrees as their gradients arrive. Then, one bucket at a time and while the
backward goes on, the processes exchange shards, finish the tree for their shard, and gather the
results. With one subtree a process, that sends the same bytes as a ring all-reduce.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..comm.collectives import all_reduce_host, gather_into, process_rank
from ..errors import InputError

Span = tuple[int, int]  # the virtual ranks from the first number up to the second

_BUCKET_BYTES = 25 << 20
# In values. A GPU sums a misaligned tensor in another order, which would change a gradient's norm.
_ALIGNMENT = 64


def _halves(span: Span) -> tuple[Span, Span]:
    start, stop = span
    middle = start + (1 << (stop - start - 1).bit_length() - 1)
    return (start, middle), (middle, stop)


def _subtrees(span: Span, hosted: range) -> list[Span]:
    """The largest subtrees of ``span`` that have only hosted ranks."""
    if span[1] <= hosted.start or hosted.stop <= span[0]:
        return []
    if hosted.start <= span[0] and span[1] <= hosted.stop:
        return [span]
    return [subtree for half in _halves(span) for subtree in _subtrees(half, hosted)]


def _family(span: Span) -> Iterator[tuple[Span, tuple[Span, Span]]]:
    """Each node below ``span``, with its sibling and its parent."""
    if span[1] - span[0] > 1:
        left, right = _halves(span)
        yield from ((left, (right, span)), (right, (left, span)), *_family(left), *_family(right))


def _total(span: Span, parts: dict[Span, Tensor]) -> Tensor:
    if span in parts:
        return parts[span]
    left, right = _halves(span)
    return _total(left, parts).add_(_total(right, parts))


@dataclass
class _Bucket:
    like: Tensor
    offsets: dict[int, int] = field(default_factory=dict)  # by parameter number
    size: int = 0
    missing: int = 0  # sums of subtrees that have yet to be copied in
    rows: Tensor | None = None  # one for each subtree; the first ends up holding the mean
    received: Any = None
    work: Any = None


class GradientSum:
    """The gradients of one backward. Every process must build it and call `finish`."""

    def __init__(self, parameters: Sequence[nn.Parameter], layout: Sequence[range]) -> None:
        self._parameters, self._count = parameters, layout[-1].stop
        self._all_subtrees = [_subtrees((0, self._count), hosted) for hosted in layout]
        self._subtrees = self._all_subtrees[process_rank()]
        self._family = {node: kin for root in self._subtrees for node, kin in _family(root)}
        self._partial: list[dict[Span, Tensor | None]] = [{} for _ in parameters]
        self._arrived: list[set[int]] = [set() for _ in parameters]
        self._used = [False] * len(parameters)
        self._buckets = self._make_buckets() if len(layout) > 1 else []
        self._bucket_of = {n: bucket for bucket in self._buckets for n in bucket.offsets}
        self.ready = self._sent = 0

    def _make_buckets(self) -> list[_Bucket]:
        """Last parameters first, which is roughly the order in which gradients arrive."""
        buckets: list[_Bucket] = []
        filling: dict[Any, _Bucket] = {}
        for number, parameter in reversed(list(enumerate(self._parameters))):
            bucket = filling.get(kind := (parameter.dtype, parameter.device))
            if bucket is None or bucket.size * parameter.element_size() >= _BUCKET_BYTES:
                buckets.append(bucket := _Bucket(parameter))
                filling[kind] = bucket
            bucket.offsets[number] = bucket.size
            bucket.size += -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT
            bucket.missing += len(self._subtrees)
        return buckets

    def add(self, rank: int, number: int, gradient: Tensor | None) -> bool:
        """Take over a rank's gradient of a parameter, and tell if another bucket became ready."""
        if rank in self._arrived[number]:
            raise InputError(
                "A parameter got a second gradient from one virtual rank. Do not call backward in "
                "loss_fn, and pass use_reentrant=False to torch.utils.checkpoint."
            )
        if gradient is not None and gradient.layout is not torch.strided:
            raise InputError("Virtual ranks cannot add sparse gradients. Pass sparse=False.")
        self._arrived[number].add(rank)
        self._used[number] |= gradient is not None
        span, partial = (rank, rank + 1), self._partial[number]
        while span in self._family and self._family[span][0] in partial:
            sibling, span = self._family[span]
            other = partial.pop(sibling)
            if other is not None:  # not in place, as it can be a view of a paused rank's gradient
                gradient = other if gradient is None else other + gradient
        if span in self._family or not self._buckets:
            partial[span] = gradient
            return False
        return self._put_in_bucket(number, self._subtrees.index(span), gradient)

    def add_unused(self, rank: int) -> None:
        """Call this when a rank's backward has ended."""
        for number, arrived in enumerate(self._arrived):
            if rank not in arrived:
                self.add(rank, number, None)

    def _put_in_bucket(self, number: int, row: int, gradient: Tensor | None) -> bool:
        bucket, processes = self._bucket_of[number], len(self._all_subtrees)
        if bucket.rows is None:
            width = -(-bucket.size // processes) * processes
            bucket.rows = bucket.like.new_empty(len(self._subtrees), width)
        place = self._view(number, bucket.rows[row])
        if gradient is None:
            place.fill_(-0.0)  # adding it changes no bit, whereas 0.0 would turn -0.0 into 0.0
        else:
            place.copy_(gradient)
        bucket.missing -= 1
        before = self.ready
        while self.ready < len(self._buckets) and not self._buckets[self.ready].missing:
            self.ready += 1
        return self.ready > before

    def _view(self, number: int, row: Tensor) -> Tensor:
        """A parameter's part of a bucket's row, laid out as autograd would lay out its gradient."""
        parameter, offset = self._parameters[number], self._bucket_of[number].offsets[number]
        part = row[offset : offset + parameter.numel()]
        if parameter.is_contiguous():
            return part.view(parameter.shape)
        return part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())

    def send(self, count: int) -> None:
        """Start the exchange of the first ``count`` buckets, which all processes have ready."""
        for index in range(self._sent, count):
            self._exchange_shards(self._buckets[index])
            if index > 0:  # that exchange has had the longest to complete
                self._add_and_gather(self._buckets[index - 1])
        self._sent = max(self._sent, count)

    def _exchange_shards(self, bucket: _Bucket) -> None:
        assert bucket.rows is not None
        processes = len(self._all_subtrees)
        outgoing = bucket.rows.view(len(bucket.rows), processes, -1).transpose(0, 1).flatten(0, 1)
        counts = [len(subtrees) for subtrees in self._all_subtrees]
        bucket.received = outgoing.new_empty(sum(counts), outgoing.shape[1])
        bucket.work = dist.all_to_all_single(
            bucket.received,
            outgoing.contiguous(),
            counts,
            [len(bucket.rows)] * processes,
            async_op=True,
        )

    def _add_and_gather(self, bucket: _Bucket) -> None:
        assert bucket.rows is not None
        bucket.work.wait()
        spans = [span for subtrees in self._all_subtrees for span in subtrees]
        shard = _total((0, self._count), dict(zip(spans, bucket.received))) * (1 / self._count)
        if len(bucket.rows) > 1:  # the gradients must not keep the other rows alive
            bucket.rows = torch.empty_like(bucket.rows[:1])
        bucket.received = None
        bucket.work = gather_into(bucket.rows[0], shard, async_op=True)

    def finish(self, take: Callable[[int, Tensor], None]) -> None:
        """Call ``take`` with the mean gradient of each parameter that any virtual rank used."""
        if not self._buckets:
            for number, partial in enumerate(self._partial):
                if (total := partial.pop((0, self._count))) is not None:
                    take(number, total * (1 / self._count))
            return
        self._add_and_gather(self._buckets[-1])
        used = all_reduce_host(torch.tensor(self._used, dtype=torch.int32)).tolist()
        for bucket in self._buckets:
            assert bucket.rows is not None
            bucket.work.wait()
            for number in bucket.offsets:
                if used[number]:
                    take(number, self._view(number, bucket.rows[0]))
