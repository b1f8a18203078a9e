"""How the ranks of the exact backend reach each other. gloo or NCCL only moves bytes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..state.values import as_bytes
from .tree import reduce_rows, reduced

# Up to this many bytes from all ranks together, one all-gather is faster than two rounds of shards.
_GATHER_BYTES = 1 << 20
# The bytes that are reduced at a time on the host. It holds one of DDP's buckets.
_HOST_CHUNK_BYTES = 32 << 20
# It keeps our single messages apart from those that users send.
_TAG = 2**31 - 2


def fill(output: Tensor, value: Tensor) -> None:
    output.data.copy_(value.reshape(output.shape))  # unseen by autograd, as real collectives are


def has_nccl(group: Any) -> bool:
    if torch.device("cuda") not in group._device_types:
        return False
    return group._get_backend(torch.device("cuda")).name() == "nccl"


class Transport:
    """Without NCCL, as for ranks that share a GPU, CUDA tensors travel through the host."""

    def __init__(self, carrier: Any) -> None:
        self.carrier = carrier
        self.size = carrier.size()
        self._has_nccl = has_nccl(carrier)
        self._has_host = torch.device("cpu") in carrier._device_types
        # torch 2.14 has renamed these.
        self._all_gather = getattr(carrier, "all_gather_single", None) or carrier._allgather_base
        self._all_to_all = getattr(carrier, "all_to_all_single", None) or carrier.alltoall_base

    def rank(self) -> int:
        return self.carrier.rank()

    def serves(self, tensor: Tensor) -> bool:
        """Whether the carrier takes tensors on that device."""
        return self._has_nccl if tensor.is_cuda else self._has_host

    def carried(self, tensor: Tensor) -> Tensor:
        """The tensor on a device that the carrier serves, which is its own if possible."""
        if self.serves(tensor):
            return tensor.detach()
        return tensor.detach().to("cpu" if tensor.is_cuda else "cuda")

    def stack(self, tensor: Tensor) -> Tensor:
        """All ranks' tensors, which have one shape, as the rows of one."""
        own = self.carried(tensor)
        rows = own.new_empty(self.size, *own.shape)
        if own.numel():
            self._all_gather(as_bytes(rows), as_bytes(own)).wait()
        return rows

    def exchange(self, parts: Sequence[Tensor], like: Sequence[Tensor]) -> Sequence[Tensor]:
        """Send ``parts[n]`` to rank n, and return what arrives, which has the sizes of ``like``."""
        outgoing = self.carried(torch.cat([as_bytes(part) for part in parts]))
        sizes = [part.nbytes for part in like]
        incoming = outgoing.new_empty(sum(sizes))
        self._all_to_all(incoming, outgoing, sizes, [part.nbytes for part in parts]).wait()
        return incoming.view(like[0].dtype).split([part.numel() for part in like])

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if tensor.numel():
            values = self.carried(tensor).contiguous()
            options = dist.BroadcastOptions()
            options.rootRank = root
            self.carrier.broadcast([as_bytes(values)], options).wait()
            _put_back(tensor, values)

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        if tensor.nbytes * self.size <= _GATHER_BYTES:
            fill(tensor, reduced(self.stack(tensor), op))
            return
        values = self.carried(tensor).contiguous()
        flat = values.view(-1)
        whole = len(flat) - len(flat) % self.size
        if flat.is_cpu:
            step = max(_HOST_CHUNK_BYTES // flat.element_size() // self.size, 1) * self.size
            for chunk in flat[:whole].split(step):
                self._reduce_on_host(chunk, op)
        else:
            self._reduce_in_shards(flat[:whole], op)
        fill(flat[whole:], reduced(self.stack(flat[whole:]), op))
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
