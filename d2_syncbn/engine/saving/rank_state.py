"""Each rank's own state, as far as a checkpoint's ``model`` and ``hooks`` do not hold it."""

import hashlib
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import methodcaller
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...compat import get_logger
from ...core.comm.collectives import broadcast_object, get_rank
from ...core.precise_bn.audit import digest_of
from ...core.virtual.snapshot import attributes_of, is_shared, overwrite, pickled
from ..parallel import device_of, is_shard

logger = get_logger(__name__)

_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}


class _Hasher(pickle.Pickler):
    """Hashes a value, and notes what in it a checkpoint should not hold."""

    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=16)
        self.has_shared = self.has_activation = False
        super().__init__(SimpleNamespace(write=self.hash.update))

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, type) or type(value) in (int, float, str, tuple, dict, list):
            return None
        if is_shard(value) or type(value).__module__.startswith("torch.distributed"):
            return "FSDP's"
        if is_shared(value):
            self.has_shared |= isinstance(value, nn.Module | nn.Parameter)
            return getattr(value, "__qualname__", "shared")
        if isinstance(value, Tensor):
            self.has_activation |= value.grad_fn is not None and value.dim() > 0
            return str(value.dtype), list(value.shape), digest_of(value.to_dense())
        return pickled(value) if isinstance(value, torch.Generator) else None


def _hashed(value: Any) -> tuple[object, _Hasher]:
    hasher = _Hasher()
    try:
        hasher.dump(value)
    except Exception:  # an iterator that cannot be pickled always counts as changed
        return object() if isinstance(value, Iterator) else None, hasher
    return hasher.hash.digest(), hasher


def digest(value: Any) -> object:
    """A hash of ``value``. FSDP's shards are left out, so they count as equal on all ranks."""
    return repr(value) if type(value) in (type(None), bool, int, float, str) else _hashed(value)[0]


def own_state(model: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """By dotted path: the rank's own tensors that the state dict has, and all its other state."""
    listed, others = {}, {}
    for prefix, module in model.named_modules():
        dot, buffers = f"{prefix}." if prefix else "", dict(module.named_buffers(recurse=False))
        parameters = dict(module.named_parameters(recurse=False))
        for name, value in (attributes_of(module) | buffers | parameters).items():
            is_tensor = name in buffers or name in parameters
            if is_tensor and name not in module._non_persistent_buffers_set:
                if not is_shared(value):
                    listed[dot + name] = value
            elif name not in _TORCHS_OWN:
                others[dot + name] = value
    return listed, others


def digests(state: Mapping[str, Any]) -> dict[str, object]:
    return {path: digest(value) for path, value in state.items()}


def changes(
    state: Mapping[str, Any], before: Mapping[str, object], warned: set[str]
) -> dict[str, Any]:
    """The values whose digests are not those ``before``, without activations.

    Args:
        warned: the paths that are known not to be savable. It is added to.
    """
    found = {}
    for path in sorted(path for path in state if digest(state[path]) != before.get(path, ...)):
        hasher = _hashed(value := state[path])[1]
        if hasher.has_activation:  # the next forward computes it again
            continue
        if not hasher.has_shared and pickled(value) is not None:
            found[path] = tree_map_only(Tensor, lambda t: t.detach().to("cpu", copy=True), value)
        elif path not in warned:
            warned.add(path)
            logger.warning(
                f"The model's {path} changes in training and cannot be saved, so a resumed run "
                "starts it afresh. Keep that state in numbers, tensors, arrays or generators."
            )
    return found


def load_own_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    for path, value in state.items():
        prefix, _, name = path.rpartition(".")
        try:
            module = model.get_submodule(prefix)
        except AttributeError:  # a module without weights has been removed from the model
            continue
        old: Any = getattr(module, name, None)
        device = old.device if isinstance(old, Tensor) else device_of(model)
        value = tree_map_only(Tensor, methodcaller("to", device, copy=True), value)
        if isinstance(old, nn.Parameter):
            old.data = value
        elif type(old) is type(value) and type(old) in (list, dict):  # a closure may hold it too
            overwrite(old, value)
        else:
            setattr(module, name, value)


@contextmanager
def with_buffers_of_rank_0(model: nn.Module) -> Iterator[None]:
    """Give the model, for a while, the buffers that get saved. Every rank must call this."""
    buffers = dict(model.named_buffers())
    own = {name: buffer.data for name, buffer in buffers.items()}
    mine = {name: data.cpu() for name, data in own.items()} if get_rank() == 0 else {}
    try:
        for name, value in broadcast_object(mine).items():
            buffers[name].data = value.to(own[name].device, copy=True)
        yield
    finally:
        for name, data in own.items():
            buffers[name].data = data
