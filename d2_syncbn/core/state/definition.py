"""Which of a model's attributes can differ between ranks, and so belong to one rank.

They are its modules' buffers, frozen parameters and attributes, apart from what
`is_excluded_from_rank_state` lists.
"""

import logging
import random
import types
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..origin import module_of

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, logging.Logger)
_GLOBAL_GENERATORS = (torch.default_generator, np.random.mtrand._rand, random.random.__self__)  # type: ignore[attr-defined]
# Objects of these packages wrap or compile a model, and keep their own books.
_WRAPPERS = ("torch.distributed.", "torch._C._distributed", "torch._dynamo.")
_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}


def is_wrapper_class(cls: type) -> bool:
    return module_of(cls).startswith(_WRAPPERS)


def belongs_to_wrapper(value: object) -> bool:
    """Whether the value belongs to FSDP or the like, as a shard or a process group does."""
    return is_wrapper_class(type(value))


def is_excluded_from_rank_state(value: object) -> bool:
    """Whether it is an nn.Module, code, a global generator, or a parameter that DDP keeps equal."""
    if type(value) in weakref.ProxyTypes or isinstance(value, (nn.Module, *_CODE)):
        return True
    if belongs_to_wrapper(value):
        return True
    if isinstance(value, nn.Parameter):
        return value.requires_grad
    generators = (*_GLOBAL_GENERATORS, *torch.cuda.default_generators)
    return isinstance(value, GENERATORS) and any(value is known for known in generators)


def attributes_of(module: Any) -> dict[str, Any]:
    """A module's ``__dict__``, or a copy of what TorchScript keeps in its place."""
    if not isinstance(module, torch.jit.ScriptModule):
        return vars(module)
    return {name: getattr(module, name) for name in module._concrete_type.get_attributes()}


class RankLocalState(NamedTuple):
    """What of a model can differ between ranks, by dotted path."""

    listed: dict[str, Any]  # the tensors that the state dict has, also the trainable ones
    others: dict[str, Any]


def rank_local_state(model: nn.Module) -> RankLocalState:
    """Collect the model's tensors and attributes that can differ between ranks."""
    listed = {}
    others = {}
    for prefix, module in model.named_modules():
        dot = f"{prefix}." if prefix else ""
        tensors = dict(module.named_buffers(recurse=False))
        tensors.update(module.named_parameters(recurse=False))
        for name, value in (attributes_of(module) | tensors).items():
            if name in tensors and name not in module._non_persistent_buffers_set:
                if not belongs_to_wrapper(value):
                    listed[dot + name] = value.detach()
            elif name not in _TORCHS_OWN:
                others[dot + name] = value
    return RankLocalState(listed, others)
