"""Recomputing parts of a model in backward, so that their inner activations need not be kept."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from detectron2.layers import CNNBlockBase, FrozenBatchNorm2d
from detectron2.modeling.roi_heads import Res5ROIHeads
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ..core.batch_norm.layer import SyncBatchNorm
from ..core.batch_norm.replay import replay_contexts
from ..core.errors import InputError
from ..core.origin import has_base, module_of
from .roi_heads import Res5ROIHeadsExtraNorm, lazy_rois_of, pools_lazily, with_usual_layout


def recompute_blocks(model: nn.Module) -> None:
    """Make each block of ``model`` keep only its input, and run again in backward.

    Blocks are detectron2's residual blocks and stems, transformer blocks, and stacks of
    convolutions. A C4 head also pools its ROIs again. Results and state-dict keys stay the same.
    Our SyncBN layers reuse their pooled statistics, so no collective is added, and no buffer
    is updated twice. Call this before wrapping the model in DDP or FSDP.
    """
    blocks = list(_outermost_blocks(model))
    if not blocks:
        raise InputError(
            "SOLVER.RECOMPUTE needs residual blocks, transformer blocks or stacks of convolutions, "
            f"and this {type(model).__name__} has none. Turn it off, or derive its blocks from "
            "CNNBlockBase."
        )
    for block in blocks:
        if not hasattr(block, "_block_class"):
            block.__class__ = _recomputed_class(block.__class__)


def _outermost_blocks(module: Any) -> Iterator[Any]:
    children = list(module.children())
    if _is_c4_head(module):
        yield module
        _, *later_blocks = module.res5  # the head recomputes the first one, with its pooling
        children = later_blocks + [child for child in children if child is not module.res5]
    elif isinstance(module, CNNBlockBase) or _is_transformer_block(module) or _is_stack(module):
        yield module
        return
    for child in children:
        yield from _outermost_blocks(child)


def _is_c4_head(module: Any) -> bool:
    owners = [cls for cls in type(module).__mro__ if "_shared_roi_transform" in vars(cls)]
    is_stock = bool(owners) and set(owners) <= {_PoolAgain, Res5ROIHeadsExtraNorm, Res5ROIHeads}
    return is_stock and type(module.res5) is nn.Sequential


def _is_transformer_block(module: nn.Module) -> bool:
    kinds = " ".join(type(child).__name__ for child in module.children())
    is_block = any(cls.__name__.endswith(("Block", "Layer")) for cls in type(module).__mro__)
    return is_block and "Attention" in kinds and "Norm" in kinds


def _is_stack(module: nn.Module) -> bool:
    """Whether it is a sequence that starts with a convolution, and that can safely run twice."""
    if not isinstance(module, nn.Sequential) or len(module) < 2:
        return False
    is_plain = not any(has_base(m, "CycleBatchNormList", "CNNBlockBase") for m in module.modules())
    return is_plain and isinstance(module[0], nn.Conv2d | nn.ConvTranspose2d)


@torch.compiler.disable  # torch.compile accepts only dispatch modes from a context_fn
def _recomputed(block: nn.Module, function: Callable[..., Any], *args: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*args)
    others = [m for m in block.modules() if not isinstance(m, SyncBatchNorm | FrozenBatchNorm2d)]
    contexts = partial(replay_contexts, [module for module in others if module._buffers])
    return checkpoint(function, *args, use_reentrant=False, context_fn=contexts)


class _Mixin(nn.Module):
    """Comes before a block's own class among the bases of its new one."""

    _block_class: Any

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle finds a class by its name, and this one was made at run time.
        state = super().__reduce_ex__(2)[2:]
        return _new_block, (self._block_class,), *state


class _ForwardAgain(_Mixin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _recomputed(self, partial(super().forward, **kwargs), *args)


class _LayersAgain(_Mixin):
    """For mask and keypoint heads, whose forward also computes the loss and logs."""

    def layers(self, x: Tensor) -> Tensor:
        return _recomputed(self, partial(self._block_class.layers, self), x)


class _PoolAgain(_Mixin):
    """For C4 heads. The pooled ROIs are the largest tensor that such a detector would keep."""

    res5: Any
    pooler: Any

    def _shared_roi_transform(self, features: list[Tensor], boxes: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return self._block_class._shared_roi_transform(self, features, boxes)
        first, *others = self.res5
        is_lazy = pools_lazily(self, features[0], boxes)

        def start(*maps: Tensor) -> Tensor:
            if is_lazy:
                return first(lazy_rois_of(self, maps[0], boxes))
            with _Remade(partial(self.pooler, list(maps), boxes)) as pooled:
                return first(pooled.value)

        x = _recomputed(first, start, *features)
        for block in others:
            x = block(x)
        return with_usual_layout(self, x) if is_lazy else x


class _Remade(TorchFunctionMode):
    """Holds ``value = make()``. Convolutions do not save it for backward, but make it again.

    A checkpoint alone would keep it while its block's synced layers wait for the other ranks.
    """

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.value = make()
        self._version = self.value._version
        device = self.value.device.type
        shape = self.value.shape
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        remake = torch.no_grad()(make)
        if casts:
            remake = torch.autocast(device, torch.get_autocast_dtype(device))(remake)
        self._hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: tensor.dtype if tensor.shape == shape else tensor,
            lambda kept: kept if isinstance(kept, Tensor) else remake().to(kept),
        )

    def _is_value(self, x: Tensor) -> bool:
        """FSDP passes on a view, and a block of the user's may have written to it."""
        is_view = x.untyped_storage() is self.value.untyped_storage()
        is_whole = (x.shape, x.stride()) == (self.value.shape, self.value.stride())
        return is_view and is_whole and x._version == self._version

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_reader = func is torch.conv2d and self._is_value(args[0])
        # The hooks know the value by its shape, so they would mistake a weight of that shape.
        may_drop = is_reader and args[1].shape != args[0].shape
        with self._hooks if may_drop else nullcontext():
            return func(*args, **(kwargs or {}))


@cache
def _recomputed_class(cls: type) -> Any:
    mixin: type = _ForwardAgain
    if issubclass(cls, Res5ROIHeads):
        mixin = _PoolAgain
    elif issubclass(cls, nn.Sequential) and hasattr(cls, "layers"):
        mixin = _LayersAgain
    attributes = {"_block_class": cls, "__module__": module_of(cls)}
    return type(f"Recomputed{cls.__name__}", (mixin, cls), attributes)


def _new_block(cls: type) -> nn.Module:
    return object.__new__(_recomputed_class(cls))
