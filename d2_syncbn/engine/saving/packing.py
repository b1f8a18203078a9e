"""Keeping any value in a checkpoint that still loads under ``torch.load(weights_only=True)``."""

import io
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from ...core.comm.collectives import own_location, to_bytes
from ...trust.pickles import load_torch

_PICKLED = "d2_syncbn.pickled"


def _is_plain(value: object) -> bool:
    return type(value) in (bool, int, float, str, type(None))


def pack(value: Any) -> Any:
    """Pickle into a tensor what ``weights_only`` would refuse, such as a NumPy number."""
    if _is_plain(value) or isinstance(value, Tensor):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(pack, value))
    if type(value) is dict and all(map(_is_plain, value)):
        return {key: pack(item) for key, item in value.items()}
    if type(value) is OrderedDict and all(isinstance(item, Tensor) for item in value.values()):
        return value  # a model's state dict
    return {_PICKLED: torch.frombuffer(bytearray(to_bytes(value)), dtype=torch.uint8)}


def unpack(value: Any, source: str, *, trust: bool) -> Any:
    """Undo `pack`. ``source`` names the file in messages."""
    if type(value) in (list, tuple):
        return type(value)(unpack(item, source, trust=trust) for item in value)
    if type(value) is not dict:
        return value
    if _PICKLED in value:
        data = io.BytesIO(value[_PICKLED].numpy().tobytes())
        location = own_location if torch.cuda.is_initialized() else "cpu"
        return load_torch(data, location, trust=trust, source=source)
    return {key: unpack(item, source, trust=trust) for key, item in value.items()}
