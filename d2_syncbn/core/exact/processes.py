"""The exact backend between processes. gloo or NCCL, the carrier, only moves bytes."""

import atexit
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ..state.values import as_bytes
from .operations import Collectives, Transport, fill, reduced
from .tree import reduce_rows

# Up to this many bytes from all ranks together, one all-gather is faster than two rounds of shards.
_GATHER_BYTES = 1 << 20
# The bytes that are reduced at a time on the host. It holds one of DDP's buckets.
_HOST_CHUNK_BYTES = 32 << 20
# It keeps our single messages apart from those that users send.
_TAG = 2**31 - 2
# An old torch holds the GIL while it destroys a gloo group, whose threads may be waiting for it.
_never_destroyed: list[Any] = []


@cache
def _pause_at_exit() -> None:
    """Give gloo's threads the GIL before Python shuts down.

    They need it to free the tensors of their last collective, and a thread that still waits for it
    at the shutdown aborts the process.
    """
    atexit.register(time.sleep, 0.1)


def has_nccl(group: Any) -> bool:
    if torch.device("cuda") not in group._device_types:
        return False
    return group._get_backend(torch.device("cuda")).name() == "nccl"


class Processes(Transport):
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

    def stack(self, name: str, tensor: Tensor) -> Tensor:
        own = self.carried(tensor)
        rows = own.new_empty(self.size, *own.shape)
        if own.numel():
            self._all_gather(as_bytes(rows), as_bytes(own)).wait()
        return rows

    def exchange(
        self, name: str, parts: Sequence[Tensor], like: Sequence[Tensor], *, even: bool = False
    ) -> Sequence[Tensor]:
        outgoing = self.carried(torch.cat([as_bytes(part) for part in parts]))
        sizes = [part.nbytes for part in like]
        incoming = outgoing.new_empty(sum(sizes))
        self._all_to_all(incoming, outgoing, sizes, [part.nbytes for part in parts]).wait()
        return incoming.view(like[0].dtype).split([part.numel() for part in like])

    def broadcast(self, name: str, tensor: Tensor, root: int) -> None:
        if tensor.numel():
            values = self.carried(tensor).contiguous()
            options = dist.BroadcastOptions()
            options.rootRank = root
            self.carrier.broadcast([as_bytes(values)], options).wait()
            _put_back(tensor, values)

    def all_reduce(self, name: str, tensor: Tensor, op: str) -> None:
        if tensor.nbytes * self.size <= _GATHER_BYTES:
            super().all_reduce(name, tensor, op)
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
        super().all_reduce(name, flat[whole:], op)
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


class _Arriving(dist.Work):
    """A receive into host memory, whose values go on to the GPU when it is waited for."""

    def __init__(self, work: Any, tensor: Tensor, values: Tensor) -> None:
        super().__init__()
        self._work = work
        self._tensor = tensor
        self._values = values

    def wait(self, *timeout: Any) -> bool:
        self._work.wait(*timeout)
        fill(self._tensor, self._values)
        return True

    def _source_rank(self) -> int:
        return self._work._source_rank()


class ExactGroup(Collectives, ProcessGroup):  # type: ignore[misc]
    """A process group that has the ranks of ``carrier``, and adds in the order of `tree`."""

    transport: Processes

    def __init__(self, carrier: Any) -> None:
        ProcessGroup.__init__(self, carrier.rank(), carrier.size())  # type: ignore[call-arg]
        self.transport = Processes(carrier)
        _pause_at_exit()
        if torch.__version__ < "2.7":
            _never_destroyed.append(carrier)
        for device in carrier._device_types:  # torch keeps a group's name in its backends
            backend = carrier._get_backend(device)
            kinds = ProcessGroup.BackendType
            kind = kinds.NCCL if backend.name() == "nccl" else kinds.GLOO
            self._register_backend(device, kind, backend)

    def _done(self, outputs: Sequence[Tensor] = (), values: Any = ()) -> Any:
        done = super()._done(outputs, values)
        if torch.__version__ >= "2.7":
            return done
        # Older versions let a Python handle die while DDP still holds it.
        native: Any = torch._C._distributed_c10d
        return native._create_work_from_future(done.get_future())

    def barrier(self, opts: Any = None) -> Any:
        self.transport.stack("barrier", torch.zeros(1, device="cpu")).cpu()  # the host waits too
        return self._done()

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        return self.transport.carrier.send([self.transport.carried(tensors[0])], peer, tag)

    def _receive(self, method: str, tensor: Tensor, *where: int) -> Any:
        values = self.transport.carried(tensor)
        work = getattr(self.transport.carrier, method)([values], *where)
        return work if values.device == tensor.device else _Arriving(work, tensor, values)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        return self._receive("recv", tensors[0], peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Any:
        return self._receive("recv_anysource", tensors[0], tag)

    def name(self) -> str:
        return self.transport.carrier.name()

    def monitored_barrier(self, *args: Any, **kwargs: Any) -> None:
        self.transport.carrier.monitored_barrier(*args, **kwargs)

    def get_group_store(self) -> dist.Store:
        return self.transport.carrier.get_group_store()

    def _get_sequence_number_for_group(self) -> int:
        return self.transport.carrier._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self.transport.carrier._set_sequence_number_for_group()

    def _has_hooks(self) -> bool:
        return False

    _get_backend_name = name
    getBackendName = name  # what torch 2.4 calls from C++


def is_exact(group: object) -> bool:
    return isinstance(group, ExactGroup)


def transport_of(group: ProcessGroup) -> Processes:
    return group.transport if isinstance(group, ExactGroup) else Processes(group)


def fastest_group(tensor: Tensor) -> Any:
    """For collectives that only move bytes. The default group's carrier does not block on them."""
    world = dist.group.WORLD
    if isinstance(world, ExactGroup) and world.transport.serves(tensor):
        return world.transport.carrier
    return world
