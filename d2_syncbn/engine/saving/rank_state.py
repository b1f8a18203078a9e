"""Hashing, saving and restoring the part of a model's state that is local to one rank."""

import hashlib
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ...core.comm.collectives import broadcast_object, get_rank
from ...core.precise_bn.audit import differing_parameters, digest_of
from ...core.state.definition import belongs_to_wrapper, is_excluded_from_rank_state
from ...core.state.values import overwrite, pickled
from ..parallel import device_of

# A saved tensor goes back to the model's device, unless it stands in a dict under this key.
_ON_HOST = "d2_syncbn.on_host"


class _Hasher(pickle.Pickler):
    """Hashes a value into ``digest``, and notes what in it a checkpoint should not hold."""

    def __init__(self, value: Any) -> None:
        running_hash = hashlib.blake2b(digest_size=16)
        super().__init__(SimpleNamespace(write=running_hash.update))
        self.has_shared = False
        self.has_activation = False
        self.digest: object
        try:
            self.dump(value)
            self.digest = running_hash.digest()
        except Exception:  # what cannot be looked into always counts as changed
            self.digest = object()

    def reducer_override(self, value: Any) -> Any:
        """Hash an object that refuses to be pickled, such as a lock, by its attributes."""
        if isinstance(value, type | Iterator):
            return NotImplemented
        try:
            value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except Exception:
            return object, (), (type(value).__qualname__, getattr(value, "__dict__", None))
        return NotImplemented

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (int, float, str, tuple, dict, list):
            return None
        if isinstance(value, type):  # pickle cannot name a local class
            return None if pickled(value) else value.__qualname__
        if belongs_to_wrapper(value):
            return "FSDP's"
        if is_excluded_from_rank_state(value):
            self.has_shared |= isinstance(value, nn.Module | nn.Parameter)
            return getattr(value, "__qualname__", "shared")
        if isinstance(value, Tensor):
            self.has_activation |= value.grad_fn is not None and value.dim() > 0
            return str(value.dtype), list(value.shape), digest_of(value.to_dense())
        return pickled(value) if isinstance(value, torch.Generator) else None


def digest(value: Any) -> object:
    """A hash of ``value``. FSDP's shards are left out, so they count as equal on all ranks."""
    if type(value) in (type(None), bool, int, float, str):
        return repr(value)
    return _Hasher(value).digest


def digests(state: Mapping[str, Any]) -> dict[str, object]:
    return {path: digest(value) for path, value in state.items()}


def digest_of_tensors(state: Mapping[str, Any]) -> str:
    """A hash of the values that are tensors or arrays, as all that a model draws at random are."""
    drawn = [value for value in state.values() if isinstance(value, Tensor | np.ndarray)]
    text = repr([digest(value) for value in drawn])
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def changes(
    state: Mapping[str, Any], before: Mapping[str, object], unsaved: set[str]
) -> dict[str, Any]:
    """The values whose digests are not those ``before``, without activations.

    Args:
        unsaved: the paths that have changed and cannot be saved. It is added to.
    """
    found = {}
    for path in sorted(state):
        value = state[path]
        if path in before and digest(value) == before[path]:
            continue
        hasher = _Hasher(value)
        if hasher.has_activation:  # the next forward computes it again
            continue
        if not hasher.has_shared and pickled(value) is not None:
            found[path] = tree_map_only(Tensor, _saved, value)
        else:
            unsaved.add(path)
    return found


def _saved(tensor: Tensor) -> Any:
    copy = tensor.detach().to("cpu", copy=True)
    return {_ON_HOST: copy} if tensor.is_cpu and torch.cuda.is_initialized() else copy


def _is_marked(value: Any) -> bool:
    return type(value) is dict and _ON_HOST in value


def _restored(device: torch.device | str, value: Any) -> Any:
    if _is_marked(value):
        return value[_ON_HOST].clone()
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def load_rank_local_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    for path, value in state.items():
        prefix, _, name = path.rpartition(".")
        try:
            module = model.get_submodule(prefix)
        except AttributeError:  # a module without weights has been removed from the model
            continue
        old: Any = getattr(module, name, None)
        tensors = [leaf for leaf in tree_leaves(old) if isinstance(leaf, Tensor)]
        # A run on the CPU marks nothing, so there the newly built model is the only guide.
        is_on_host = bool(tensors) and all(tensor.is_cpu for tensor in tensors)
        has_marks = any(map(_is_marked, tree_leaves(value, _is_marked)))
        device = "cpu" if is_on_host and not has_marks else device_of(model)
        value = tree_map(partial(_restored, device), value, is_leaf=_is_marked)
        if isinstance(old, nn.Parameter):
            old.data = value
        elif type(old) is type(value) and type(old) in (list, dict):  # a closure may hold it too
            overwrite(old, value)
        else:
            setattr(module, name, value)


@contextmanager
def with_rank_0_weights(model: nn.Module, *, buffers: bool) -> Iterator[None]:
    """Temporarily load rank 0's parameters, and perhaps its buffers. Every rank must call this.

    Parameters differ if a forward writes to them, as an embedding with ``max_norm`` does.
    """
    tensors: dict[str, Tensor] = dict(model.named_buffers()) if buffers else {}
    tensors |= {name: model.get_parameter(name) for name in differing_parameters(model)}
    own = {name: tensor.data for name, tensor in tensors.items()}
    mine = {name: data.cpu() for name, data in own.items()} if get_rank() == 0 else {}
    try:
        for name, value in broadcast_object(mine).items():
            tensors[name].data = value.to(own[name].device, copy=True)
        yield
    finally:
        for name, data in own.items():
            tensors[name].data = data
