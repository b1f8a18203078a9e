"""Moving activations to the host's memory, and back when they are needed.

A whole storage moves, and comes back under the same tensors. So every view keeps its type, its
offset and its strides, and the kernels that read it later are the ones that would have.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import host
from .saved_tensors import hook_unshared

_SMALLEST = 4096  # bytes; a smaller storage is not worth a copy
_PIECE = 16 << 20  # pinned blocks are rounded up to powers of two, so a copy is cut into these
_RECENT = 4  # the storages that came back last stay, as the next nodes often read them too


def _is_movable(value: Any) -> bool:
    if type(value) is not Tensor or not value.is_cuda or value.layout != torch.strided:
        return False
    if value.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(value):
        return False
    storage = value.untyped_storage()
    return storage.nbytes() >= _SMALLEST and storage.resizable()


def _host_buffer(size: int) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError:  # WSL allows little pinned memory
        return torch.empty(size, dtype=torch.uint8, device="cpu")


@contextmanager
def _without_modes() -> Iterator[None]:
    """Keep our operators from the script's modes and transforms."""
    native: Any = torch._C
    with native.DisableTorchFunction(), native._DisableTorchDispatch(), native._DisableFuncTorch():
        yield


class _Storage:
    """One storage. Its copies are queued on the current stream, and the host does not wait."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage
        self.size = storage.nbytes()
        self.device = storage.device
        self.views: weakref.WeakSet[Tensor] = weakref.WeakSet()  # those that autograd keeps
        self.pieces: list[Tensor] = []  # while it is offloaded
        self._stream: Any = None  # that of its last copy

    def is_only_saved(self) -> bool:
        """Whether no other tensor refers to the storage, so that nothing can read or write it."""
        users = torch._C._storage_Use_Count(self.storage._cdata)
        return users == len(self.views) + 1  # the storage's own Python object is one

    def _bytes(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(self.storage)

    def offload(self) -> None:
        """All streams must have finished their work on the storage."""
        self._stream = torch.cuda.current_stream(self.device)
        whole = self._bytes()
        parts = whole.split(_PIECE)
        self.pieces = [_host_buffer(len(part)).copy_(part, non_blocking=True) for part in parts]
        whole.record_stream(self._stream)  # the memory may belong to another stream
        self.storage.resize_(0)

    def fetch(self) -> None:
        """Make the storage ready for the current stream."""
        if self._stream is None:
            return
        stream = torch.cuda.current_stream(self.device)
        if stream != self._stream:
            stream.wait_stream(self._stream)
            if not self.pieces:
                self._bytes().record_stream(stream)
        if self.pieces:
            with torch.cuda.device(self.device):
                self.storage.resize_(self.size)
            for part, piece in zip(self._bytes().split(_PIECE), self.pieces):
                part.copy_(piece, non_blocking=True)
            self.pieces = []
            self._stream = stream


def _synchronize(blocks: Iterable[_Storage]) -> None:
    for device in {block.device for block in blocks}:
        torch.cuda.synchronize(device)


class _Saved(NamedTuple):
    tensor: Tensor
    version: int
    block: _Storage


class ActivationOffloader:
    """One rank's activations: those that autograd has saved, and those that the forward still has.

    Args:
        before_fetch: called when the backward needs a tensor that may have been offloaded.

    Attributes:
        lock: held while a storage moves, since a second thread offloads for a rank that is idle.
    """

    def __init__(self, before_fetch: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self._before_fetch = before_fetch
        self._roots: Any = weakref.WeakValueDictionary()  # by each tensor's id and version
        self._blocks: dict[int, weakref.ref[_Storage]] = {}  # by storage, the oldest first
        self._fetched: deque[int] = deque(maxlen=_RECENT)
        self._live: weakref.WeakSet[Any] = weakref.WeakSet()
        self._collectives: list[tuple[Callable[[], bool], weakref.WeakSet[Any]]] = []
        self._is_searching = False
        self.most_offloaded = 0
        self.saved = 0  # bytes that have hooks, wherever they are
        self.offloaded = 0
        self.copied = 0  # to the host, since the start
        self.batches = 0  # of blocks that were offloaded together

    # Saved tensors.

    def track_graph(self, value: Any) -> None:
        """Remember a tensor, so that `hook_saved` can search its autograd graph."""
        has_graph = isinstance(value, Tensor) and value.grad_fn is not None
        if has_graph and not torch._C._functorch.is_functorch_wrapped_tensor(value):
            self._roots[id(value), value._version] = value

    def hook_saved(self) -> None:
        """Put saved-tensor hooks on the tensors that only autograd holds, so that they can move.

        Only the thread that runs the model may call this.
        """
        with self.lock, _without_modes():
            roots = self._unchanged_roots()
            self._is_searching = True
            try:
                hook_unshared(roots, _is_movable, self._pack, self._unpack)
            finally:
                self._is_searching = False

    def _unchanged_roots(self) -> list[Tensor]:
        """Asking a view for its graph after a write would add a node to that."""
        roots = []
        for (_, version), tensor in list(self._roots.items()):
            tensor._fix_weakref()  # which torch asks for after a weak reference has given a tensor
            if tensor._version == version:
                roots.append(tensor)
        return roots

    def _pack(self, tensor: Tensor) -> _Saved:
        view = tensor.detach()
        storage = view.untyped_storage()
        block = self._block_of(storage) or self._add(storage)
        block.views.add(view)
        return _Saved(view, view._version, block)

    def _unpack(self, saved: _Saved) -> Tensor:
        tensor, version, block = saved
        if self._is_searching:
            return tensor
        with _without_modes():
            if tensor._version != version:  # autograd leaves this check to the hooks
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {list(tensor.shape)} is at version "
                    f"{tensor._version}; expected version {version} instead."
                )
            self._before_fetch()
            with self.lock:
                self._fetched.append(id(block))
                self._fetch(block)
                return tensor.detach()  # one more user of the storage, while the node reads it

    def _block_of(self, storage: Any) -> _Storage | None:
        reference = self._blocks.get(id(storage))
        return reference() if reference else None

    def _add(self, storage: Any) -> _Storage:
        block = _Storage(storage)
        self._blocks[id(storage)] = weakref.ref(block)
        self.saved += block.size
        weakref.finalize(block, self._forget, id(storage), vars(block))
        return block

    def _forget(self, key: int, fields: dict[str, Any]) -> None:
        del self._blocks[key]
        self.saved -= fields["size"]
        self.offloaded -= fields["size"] if fields["pieces"] else 0

    def _movable_saved(self) -> Iterator[_Storage]:
        for reference in list(self._blocks.values()):
            block = reference()
            is_on_card = block is not None and not block.pieces
            if block and is_on_card and id(block) not in self._fetched and block.is_only_saved():
                yield block

    def offload_saved(self, size: float, *, may_hook: bool) -> None:
        """Free ``size`` bytes if possible. The oldest go first, as the backward needs them last.

        Args:
            may_hook: call `hook_saved` if what has hooks is not enough.
        """
        with self.lock:
            batch = _first_blocks(self._movable_saved(), size)
            if may_hook and sum(block.size for block in batch) < size:
                self.hook_saved()
                batch = _first_blocks(self._movable_saved(), size)
            self._offload(batch)

    # Tensors that are still in use.

    def track_live_tensor(self, value: Any) -> None:
        """Remember an activation or a gradient that may be offloaded while the rank waits."""
        with torch._C.DisableTorchFunction():
            if _is_movable(value):
                self._live.add(value.untyped_storage())

    def track_collective(self, tensors: Iterable[Tensor], is_done: Callable[[], bool]) -> None:
        """Keep the tensors that a collective reads or writes on the GPU until it ends."""
        dense = [tensor for tensor in tensors if _is_movable(tensor.detach())]
        with self.lock:
            self._collectives = [entry for entry in self._collectives if not entry[0]()]
            if dense:
                storages = weakref.WeakSet(tensor.untyped_storage() for tensor in dense)
                self._collectives.append((is_done, storages))

    def _movable_live(self) -> Iterator[_Storage]:
        busy = [storages for is_done, storages in self._collectives if not is_done()]
        for storage in sorted(self._live, key=len, reverse=True):
            if storage.nbytes() and not any(storage in storages for storages in busy):
                yield self._block_of(storage) or _Storage(storage)

    @contextmanager
    def live_offloaded(self, size: float) -> Iterator[None]:
        """Free ``size`` bytes of tensors that are still in use, while their thread waits."""
        batch = []
        try:
            with self.lock:
                batch = _first_blocks(self._movable_live(), size)
                self._offload(batch)
            yield
        finally:
            if batch:
                with self.lock, _without_modes():
                    for block in batch:
                        self._fetch(block)
                    _synchronize(batch)  # any stream may read them next

    # The copies.

    def _offload(self, batch: list[_Storage]) -> None:
        if not batch:
            return
        total = self.offloaded + sum(block.size for block in batch)
        if total > self.most_offloaded:  # below that, the pinned blocks of earlier copies serve
            purpose = f"activations, of which this rank has moved {host.gib(self.offloaded)} there"
            host.require(total - self.most_offloaded, purpose)
            self.most_offloaded = total
        self.batches += 1
        with _without_modes():
            _synchronize(batch)
            for block in batch:
                block.offload()
                self.offloaded += block.size
                self.copied += block.size

    def _fetch(self, block: _Storage) -> None:
        size = block.size if block.pieces else 0
        block.fetch()
        self.offloaded -= size


def _first_blocks(blocks: Iterator[_Storage], size: float) -> list[_Storage]:
    """The first storages that together hold ``size`` bytes."""
    chosen = []
    for block in blocks if size > 0 else ():
        chosen.append(block)
        size -= block.size
        if size <= 0:
            break
    return chosen
