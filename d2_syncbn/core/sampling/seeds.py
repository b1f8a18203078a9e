"""Seeding and restoring the global random generators."""

import hashlib
import itertools
import random
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from ..comm.collectives import broadcast_object, get_rank


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends only on ``parts``. Changing the formula breaks resuming."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def shared_seed(seed: int | None) -> int:
    """``seed``, or if it is None or negative a fresh one that all ranks draw together."""
    if seed is not None and seed >= 0:
        return int(seed)
    return broadcast_object(secrets.randbits(31))


def precise_bn_seed(seed: int | None) -> int:
    """The seed of PreciseBN's own data stream."""
    return derive_seed(shared_seed(seed), "precise_bn") % 2**31


def on_device_of(model: torch.nn.Module | None) -> AbstractContextManager[object]:
    """Make the model's GPU the current one, whose generator the functions below work on."""
    tensors = () if model is None else itertools.chain(model.parameters(), model.buffers())
    first = next(iter(tensors), None)
    return torch.cuda.device(first.device) if first is not None and first.is_cuda else nullcontext()


def seed_rng(seed: int, *, device: bool = False) -> None:
    """Seed Python, NumPy and torch's CPU generator, and with ``device`` the current GPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device and torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextmanager
def preserved_rng(*, device: bool = False) -> Iterator[None]:
    """Put back on exit the generators that `seed_rng` seeds."""
    cuda = torch.cuda.get_rng_state() if device and torch.cuda.is_initialized() else None
    python = random.getstate()
    numpy = np.random.get_state()
    cpu = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if cuda is not None:
            torch.cuda.set_rng_state(cuda)


@contextmanager
def seeded_rng(seed: int, *, device: bool = False) -> Iterator[None]:
    with preserved_rng(device=device):
        seed_rng(seed, device=device)
        yield


def build_seeded(build: Callable[[], Any], seed: int) -> Any:
    """The loader that ``build`` makes. detectron2's samplers draw their seed as they are built."""
    with seeded_rng(seed + get_rank()):
        return build()
