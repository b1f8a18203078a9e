"""Letting tensors wait in the host's memory.

A whole storage moves, and comes back under the same tensors. So every view keeps its type, its
offset and its strides, and the kernels that read it later are the ones that would have.
"""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import host

_SMALLEST = 4096  # bytes; a smaller storage is not worth a copy
_PIECE = 16 << 20  # pinned blocks are rounded up to powers of two, so a copy is cut into these
_RECENT = 4  # the storages that came back last stay, as the next nodes often read them too


def _storage_of(value: Any) -> Any:
    """That of a tensor which can be parked, and otherwise None."""
    if type(value) is not Tensor or not value.is_cuda or value.layout != torch.strided:
        return None
    if value.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(value):
        return None
    storage = value.untyped_storage()
    return storage if storage.nbytes() >= _SMALLEST and storage.resizable() else None


def _host_buffer(size: int) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError:  # WSL allows little pinned memory
        return torch.empty(size, dtype=torch.uint8, device="cpu")


class _Block:
    """One storage. It is copied on the stream that was using it, and the host waits for that."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage
        self.size = storage.nbytes()
        self.views: weakref.WeakSet[Tensor] = weakref.WeakSet()  # those that autograd keeps
        self.pieces: list[Tensor] = []  # while it is parked
        self._stream = torch.cuda.current_stream(storage.device)

    def is_only_saved(self) -> bool:
        """Whether no other tensor refers to the storage, so that nothing can read or write it."""
        users = torch._C._storage_Use_Count(self.storage._cdata)
        return users == len(self.views) + 1  # the storage's own Python object is one

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        with torch.cuda.device(self.storage.device), torch.cuda.stream(self._stream):
            yield

    def _parts(self) -> Iterable[Tensor]:
        whole = torch.empty(0, dtype=torch.uint8, device=self.storage.device)
        return whole.set_(self.storage).split(_PIECE)

    def park(self) -> None:
        with self._on_stream():
            self.pieces = [_host_buffer(len(part)).copy_(part) for part in self._parts()]
            self.storage.resize_(0)

    def fetch(self) -> None:
        with self._on_stream():
            self.storage.resize_(self.size)
            for part, piece in zip(self._parts(), self.pieces):
                part.copy_(piece)
        self.pieces = []


class _Saved(NamedTuple):
    tensor: Tensor
    version: int
    block: _Block | None


class Parking:
    """One rank's activations: those that autograd has saved, and those that the forward still has.

    Attributes:
        lock: held while a storage moves, since a second thread parks for a rank that is idle.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._blocks: dict[int, weakref.ref[_Block]] = {}  # by storage, the oldest first
        self._fetched: deque[int] = deque(maxlen=_RECENT)
        self._live: weakref.WeakSet[Any] = weakref.WeakSet()
        self.most_parked = 0
        self.saved = 0  # bytes, wherever they are
        self.parked = 0
        self.copied = 0  # to the host, since the start

    def pack(self, tensor: Tensor) -> _Saved:
        if tensor.is_leaf and tensor.requires_grad:  # a parameter stays, and its data may be set
            return _Saved(tensor, tensor._version, None)
        view = tensor.detach()
        storage = _storage_of(view)
        if storage is None:
            return _Saved(view, view._version, None)
        with self.lock:
            block = self._block_of(storage) or self._add(storage)
            block.views.add(view)
        return _Saved(view, view._version, block)

    def unpack(self, saved: _Saved) -> Tensor:
        tensor, version, block = saved
        if tensor._version != version:  # autograd leaves this check to the hooks
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(tensor.shape)} is at version "
                f"{tensor._version}; expected version {version} instead."
            )
        if block is None:
            return tensor
        with self.lock:
            self._fetched.append(id(block))
            self._fetch(block)
            return tensor.detach()  # one more user of the storage, for as long as the node reads it

    def _block_of(self, storage: Any) -> _Block | None:
        reference = self._blocks.get(id(storage))
        return reference() if reference else None

    def _add(self, storage: Any) -> _Block:
        block = _Block(storage)
        self._blocks[id(storage)] = weakref.ref(block)
        self.saved += block.size
        weakref.finalize(block, self._forget, id(storage), vars(block))
        return block

    def _forget(self, key: int, fields: dict[str, Any]) -> None:
        del self._blocks[key]
        self.saved -= fields["size"]
        self.parked -= fields["size"] if fields["pieces"] else 0

    def _park(self, block: _Block) -> int:
        total = self.parked + block.size
        if total > self.most_parked:  # below that, the pinned blocks of earlier copies serve
            purpose = f"activations, of which this rank has moved {host.gib(self.parked)} there"
            host.require(total - self.most_parked, purpose)
            self.most_parked = total
        block.park()
        self.parked = total
        self.copied += block.size
        return block.size

    def _fetch(self, block: _Block) -> None:
        if block.pieces:
            block.fetch()
            self.parked -= block.size

    def park_saved(self, size: float) -> None:
        """Free ``size`` bytes if possible. The oldest go first, as the backward needs them last."""
        with self.lock:
            for reference in list(self._blocks.values()) if size > 0 else ():
                block = reference()
                if block is None or block.pieces or id(block) in self._fetched:
                    continue
                if block.is_only_saved():
                    size -= self._park(block)
                if size <= 0:
                    return

    def note_live(self, value: Any) -> None:
        """Offer an activation or its gradient to `live_parked`."""
        storage = _storage_of(value)
        if storage is not None:
            self._live.add(storage)

    def spare(self, tensors: Iterable[Tensor]) -> None:
        """Keep tensors that a collective reads or writes from `live_parked`."""
        for tensor in tensors if self._live else ():
            storage = _storage_of(tensor.detach())
            if storage is not None:
                self._live.discard(storage)

    @contextmanager
    def live_parked(self, size: float) -> Iterator[None]:
        """Free ``size`` bytes of tensors that are still in use, while their thread waits."""
        moved = []
        try:
            with self.lock:
                for storage in sorted(self._live, key=len, reverse=True) if size > 0 else ():
                    block = self._block_of(storage) or _Block(storage)
                    if size > 0 and storage.nbytes():
                        size -= self._park(block)
                        moved.append(block)
            yield
        finally:
            with self.lock:
                for block in moved:
                    self._fetch(block)
