"""Recomputing ResNet blocks in backward, so that their inner activations need not be kept."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from detectron2.modeling import ResNetBlockBase
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..core.batch_norm.kinds import BatchNorm
from ..core.batch_norm.layer import SyncBatchNorm
from ..core.batch_norm.replay import replay_contexts
from ..core.errors import InputError


def recompute_blocks(model: nn.Module) -> None:
    """Make each ResNet block of ``model`` keep only its input, and run again in backward.

    That covers the stem and the res5 of C4 heads. Results and state-dict keys stay the same. Our
    SyncBN layers reuse their pooled statistics, so no collective is added, and no BN layer updates
    its running statistics twice. Call this before wrapping the model in DDP or FSDP.
    """
    blocks = list(_outermost_blocks(model))
    if not blocks:
        raise InputError(
            f"SOLVER.RECOMPUTE needs detectron2's ResNet blocks, and this {type(model).__name__} "
            "has none. Turn it off, or derive the backbone's blocks from CNNBlockBase."
        )
    for block in blocks:
        if not isinstance(block, _Recomputed):
            block.__class__ = _recomputed_class(block.__class__)


def _outermost_blocks(module: nn.Module) -> Iterator[Any]:
    if isinstance(module, ResNetBlockBase):
        yield module
    else:
        for child in module.children():
            yield from _outermost_blocks(child)


class _Recomputed(nn.Module):
    """Comes before a block's own class among the bases of its new one."""

    _block_class: type

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return super().forward(*args, **kwargs)
        return self._checkpoint(partial(super().forward, **kwargs), args)

    @torch.compiler.disable  # torch.compile accepts only dispatch modes from a context_fn
    def _checkpoint(self, forward: Any, args: tuple[Any, ...]) -> Any:
        layers = [m for m in self.modules() if isinstance(m, BatchNorm) and m.training]
        contexts = partial(replay_contexts, [m for m in layers if not isinstance(m, SyncBatchNorm)])
        return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle finds a class by its name, and this one was made at run time.
        return _new_block, (self._block_class,), *super().__reduce_ex__(2)[2:]


@cache
def _recomputed_class(cls: type) -> Any:
    attributes = {"_block_class": cls, "__module__": cls.__module__}
    return type(f"Recomputed{cls.__name__}", (_Recomputed, cls), attributes)


def _new_block(cls: type) -> nn.Module:
    return object.__new__(_recomputed_class(cls))
