"""How the ranks of the exact backend reach each other. gloo or NCCL only moves bytes."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

from ..memory.sharing import current_memory_table
from ..state.values import as_bytes
from .shared import SharedSums
from .tree import reduce_rows, reduced

# Up to this many bytes from all ranks together, one all-gather is faster than two rounds of shards.
_GATHER_BYTES = 1 << 20
# The bytes that are reduced at a time on the host. It holds one of DDP's buckets.
_HOST_CHUNK_BYTES = 32 << 20
# It keeps our single messages apart from those that users send.
_TAG = 2**31 - 2
_FOREVER = timedelta(days=7)


def fill(output: Tensor, value: Tensor) -> None:
    output.data.copy_(value.reshape(output.shape))  # unseen by autograd, as real collectives are


def _fill_each(outputs: Sequence[Tensor], values: Tensor) -> None:
    """Fill each output with its part of ``values``. Small ones reach a GPU in one copy."""
    if values.nbytes <= _GATHER_BYTES:
        values = values.to(outputs[0].device)
    parts = values.flatten().split([output.numel() for output in outputs])
    for output, part in zip(outputs, parts):
        fill(output, part)


def has_nccl(group: Any) -> bool:
    if torch.device("cuda") not in group._device_types:
        return False
    return group._get_backend(torch.device("cuda")).name().startswith("nccl")  # or "nccl2"


class Transport:
    """Without NCCL, as for ranks that share a GPU, CUDA tensors travel through the host."""

    def __init__(self, carrier: Any) -> None:
        self.carrier = carrier
        self.size = carrier.size()
        self.has_nccl = has_nccl(carrier)
        self._has_host = torch.device("cpu") in carrier._device_types
        # torch 2.14 has renamed these.
        self._all_gather = getattr(carrier, "all_gather_single", None) or carrier._allgather_base
        self._all_to_all = getattr(carrier, "all_to_all_single", None) or carrier.alltoall_base

    def rank(self) -> int:
        return self.carrier.rank()

    def serves(self, tensor: Tensor) -> bool:
        """Whether the carrier takes tensors on that device."""
        return self.has_nccl if tensor.is_cuda else self._has_host

    def is_on_nccl(self, tensor: Tensor) -> bool:
        return self.has_nccl and (tensor.is_cuda or not self._has_host)

    def carried(self, tensor: Tensor) -> Tensor:
        """The tensor on a device that the carrier serves, which is its own if possible."""
        if self.serves(tensor):
            return tensor.detach()
        return tensor.detach().to("cpu" if tensor.is_cuda else "cuda")

    def _carry(self, start: Callable[..., Any], *arguments: Any, options: Any) -> None:
        """Do a collective of the carrier. Its timeout does not run while ranks take turns."""
        memory_table = current_memory_table()
        if memory_table is None or self.has_nccl:
            start(*arguments, options).wait()
            return
        options.timeout = _FOREVER
        work = start(*arguments, options)
        while not work.is_completed():
            with suppress(RuntimeError):  # this wait has timed out, or the collective has failed
                work.wait(self._timeout)
            quiet = time.monotonic() - memory_table.last_queue_time()
            if not work.is_completed() and quiet > self._timeout.total_seconds():
                self._give_up()
        work.wait()

    @cached_property
    def _timeout(self) -> timedelta:
        backend = self.carrier._get_backend(torch.device("cpu"))
        return getattr(
            backend, "wrapped_pg", backend
        ).options._timeout  # torch's debug mode wraps it

    def _give_up(self) -> NoReturn:
        # A receive that times out closes gloo's connections, which ends the collective too.
        peer = (self.rank() + 1) % self.size
        with suppress(RuntimeError):
            work = self.carrier.recv([torch.zeros(1, device="cpu")], peer, _TAG + 1)
            work.wait(timedelta(milliseconds=1))
        limit = round(1000 * self._timeout.total_seconds())
        raise RuntimeError(f"Timed out waiting {limit}ms for the other ranks of a collective.")

    def host_barrier(self) -> None:
        """A barrier on the host."""
        options = dist.BarrierOptions()
        options.device = torch.device("cpu")
        self._carry(self.carrier.barrier, options=options)

    def stack(self, tensor: Tensor) -> Tensor:
        """All ranks' tensors, which have one shape, as the rows of one."""
        own = self.carried(tensor)
        with torch.inference_mode(False):  # an old gloo writes to them from outside that mode
            rows = own.new_empty(self.size, *own.shape)
            arguments = as_bytes(rows), as_bytes(own)
        if own.numel():
            self._carry(self._all_gather, *arguments, options=AllgatherOptions())
        return rows

    def _exchange(self, parts: Sequence[Tensor], like: Sequence[Tensor]) -> Tensor:
        """Send ``parts[n]`` to rank n. What arrives has the sizes of ``like``, and is joined."""
        outgoing = self.carried(torch.cat([as_bytes(part) for part in parts]))
        sizes = [part.nbytes for part in like]
        incoming = outgoing.new_empty(sum(sizes))
        arguments = incoming, outgoing, sizes, [part.nbytes for part in parts]
        self._carry(self._all_to_all, *arguments, options=dist.AllToAllOptions())
        return incoming.view(like[0].dtype)

    def all_to_all(self, outputs: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        _fill_each(outputs, self._exchange(parts, outputs))

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        if len({output.numel() for output in outputs}) == 1:
            _fill_each(outputs, self.stack(tensor))
        else:
            self.all_to_all(outputs, [tensor] * self.size)

    def reduce_scatter(self, output: Tensor, parts: Sequence[Tensor], op: str) -> None:
        rows = self._exchange(parts, [output] * self.size).view(self.size, output.numel())
        fill(output, reduced(rows, op))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if tensor.numel():
            values = self.carried(tensor).contiguous()
            options = dist.BroadcastOptions()
            options.rootRank = root
            self._carry(self.carrier.broadcast, [as_bytes(values)], options=options)
            _put_back(tensor, values)

    @cached_property
    def _shared_sums(self) -> SharedSums | None:
        return None if self.has_nccl else SharedSums.among(self.stack, self.rank(), self.size)

    def _all_reduce_by_rows(self, tensor: Tensor, op: str) -> None:
        fill(tensor, reduced(self.stack(tensor), op))

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        if tensor.nbytes * self.size <= _GATHER_BYTES:
            self._all_reduce_by_rows(tensor, op)
        elif self._shared_sums is not None:
            values = tensor.data.contiguous()
            self._shared_sums.all_reduce(values.view(-1), op, self.host_barrier)
            _put_back(tensor, values)
        else:
            self._all_reduce_by_messages(tensor, op)

    def _all_reduce_by_messages(self, tensor: Tensor, op: str) -> None:
        values = self.carried(tensor).contiguous()
        flat = values.view(-1)
        whole = len(flat) - len(flat) % self.size
        if flat.is_cpu:
            self.host_barrier()  # a wait for single messages cannot allow for turns
            step = max(_HOST_CHUNK_BYTES // flat.element_size() // self.size, 1) * self.size
            for chunk in flat[:whole].split(step):
                self._reduce_on_host(chunk, op)
        else:
            self._reduce_in_shards(flat[:whole], op)
        self._all_reduce_by_rows(flat[whole:], op)
        _put_back(tensor, values)

    def _reduce_in_shards(self, values: Tensor, op: str) -> None:
        """Each rank reduces one shard. That sends the same bytes as a ring all-reduce."""
        shards = torch.empty_like(values)
        self._all_to_all(as_bytes(shards), as_bytes(values), [], []).wait()
        own = reduced(shards.view(self.size, -1), op)
        self._all_gather(as_bytes(values), as_bytes(own)).wait()

    def _reduce_on_host(self, values: Tensor, op: str) -> None:
        """The same in single messages, since gloo's collectives would copy each shard twice."""
        shards = values.view(self.size, -1)
        own = shards[self.rank()]
        rows = list(torch.empty_like(shards))
        self._swap(sent=list(shards), received=rows)
        rows[self.rank()] = own
        # The rows are ours to overwrite, and a sum in place needs no fresh memory.
        own.copy_(reduce_rows(rows, Tensor.add_) if op == "SUM" else reduced(rows, op))
        self._swap(sent=[own] * self.size, received=list(shards))

    def _swap(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> None:
        """Send each other rank its tensor of ``sent``, and fill its tensor of ``received``."""
        peers = [peer for peer in range(self.size) if peer != self.rank()]
        works = [self.carrier.recv([as_bytes(received[peer])], peer, _TAG) for peer in peers]
        works += [self.carrier.send([as_bytes(sent[peer])], peer, _TAG) for peer in peers]
        for work in works:
            work.wait()


def _put_back(tensor: Tensor, values: Tensor) -> None:
    if values.data_ptr() != tensor.data_ptr():
        fill(tensor, values)
