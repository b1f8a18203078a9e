"""Hashing what a process's optimizers have trained."""

import gc
import hashlib
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn

from ...core.state.values import bytes_of, is_plain


def parameters_of(groups: list[dict[str, Any]]) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def _modules_around(parameters: list[Tensor]) -> set[nn.Module]:
    """All modules of each model that has one of the parameters."""
    wanted = {id(parameter) for parameter in parameters if isinstance(parameter, nn.Parameter)}
    found: set[nn.Module] = set()
    for value in gc.get_objects() if wanted else ():
        is_module = issubclass(type(value), nn.Module) and "_modules" in vars(value)
        if is_module and not wanted.isdisjoint(map(id, value.parameters())):
            found.update(value.modules())
    return found


def _digest_of(tensor: Tensor) -> bytes:
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return hashlib.sha256(bytes_of(local)).digest()


class Fingerprint:
    """A running hash of the parameters of every optimizer that has stepped, and their buffers.

    When a new optimizer starts, what the others have trained is hashed and let go. So a script
    that trains one model after another keeps none of them alive.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._groups: dict[int, list[dict[str, Any]]] = {}  # which outlive their optimizers
        self._modules: set[nn.Module] = set()
        self._modules_of: Any = WeakKeyDictionary()  # by optimizer

    def note_step(self, optimizer: Any) -> None:
        if optimizer not in self._modules_of:
            self._add_held()
            self._modules_of[optimizer] = WeakSet(self._modules_with(optimizer))
        if id(optimizer) not in self._groups:
            self._modules.update(self._modules_of[optimizer])
        self._groups[id(optimizer)] = optimizer.param_groups

    def _modules_with(self, optimizer: Any) -> set[nn.Module]:
        """Searching all objects is slow, and some scripts have an optimizer for each parameter."""
        parameters = parameters_of(optimizer.param_groups)
        wanted = set(map(id, parameters))
        for modules in self._modules_of.values():
            if wanted <= {id(p) for module in modules for p in module._parameters.values()}:
                return set(modules)
        return _modules_around(parameters)

    def _add_held(self) -> None:
        for groups in self._groups.values():
            for parameter in parameters_of(groups):
                self._hash.update(_digest_of(parameter))
        buffers = {
            id(buffer): buffer
            for module in self._modules
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        }
        # The modules were found in no particular order.
        for digest in sorted(map(_digest_of, filter(is_plain, buffers.values()))):
            self._hash.update(digest)
        self._groups.clear()
        self._modules.clear()

    def finish(self) -> str:
        self._add_held()
        return self._hash.hexdigest()
