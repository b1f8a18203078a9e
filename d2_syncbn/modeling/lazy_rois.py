"""Pooling ROIs after res5's first 1x1 convolutions, which is less work for the same result.

ROIAlign mixes pixels and a 1x1 convolution mixes channels, so the two commute. A feature map has
far fewer pixels than its ROIs have bins, and a convolution of stride 2 reads a quarter of those.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.layers import ROIAlign
from torch import Tensor

from ..core.repeatable.roi_align import ROIAlignOptions, axis_weights


class _Bags(NamedTuple):
    """The pixels that each bin reads and their weights, as ``embedding_bag`` takes them."""

    pixels: Tensor
    offsets: Tensor
    weights: Tensor
    shape: tuple[int, int, int]  # the ROIs, and the bins down and across


def _bags_of(images: Tensor, rows: Tensor, columns: Tensor) -> _Bags:
    """``rows`` and ``columns`` are the (ROIs, bins, pixels) weights along the two axes."""
    count, bins_down, height = rows.shape
    _, bins_across, width = columns.shape
    # Each bin reads a rectangle of pixels, which is given by its first pixel and its size.
    top, tall = _span(rows)
    left, wide = _span(columns)
    sizes = (tall[:, :, None] * wide[:, None, :]).flatten()
    offsets = sizes.cumsum(0) - sizes
    bag = torch.repeat_interleave(sizes)
    in_bag = torch.arange(len(bag), device=bag.device) - offsets[bag]
    roi = bag // (bins_down * bins_across)
    row_bin = bag // bins_across
    column_bin = roi * bins_across + bag % bins_across
    across = wide.flatten()[column_bin]
    y = top.flatten()[row_bin] + in_bag // across
    x = left.flatten()[column_bin] + in_bag % across
    weights = rows.flatten()[row_bin * height + y] * columns.flatten()[column_bin * width + x]
    pixels = (images[roi] * height + y) * width + x
    return _Bags(pixels, offsets, weights, (count, bins_down, bins_across))


def _span(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each bin's first pixel with a weight, and the number of pixels up to its last."""
    is_read = (weights != 0).to(torch.uint8)
    first = is_read.argmax(2)
    end = weights.shape[2] - is_read.flip(2).argmax(2)
    return first, (end - first) * is_read.amax(2)


class LazyROIs:
    """Stands for ``roi_align(features, rois)``, as the input of convolutions with a 1x1 kernel.

    A block that is called with it runs its own ``forward``, so FSDP and checkpoints work as usual.

    Args:
        rois: (R, 5), each with its image's number and its corners.
    """

    def __init__(self, features: Tensor, rois: Tensor, roi_align: ROIAlign) -> None:
        self._features = features
        self._rois = rois.detach().to(features.dtype)
        height, width = roi_align.output_size
        self._options = ROIAlignOptions(
            roi_align.spatial_scale, height, width, roi_align.sampling_ratio, roi_align.aligned
        )
        self._convolved: dict[Tensor, Tensor] | None = None  # by weight; only parts keep them
        self._bags: dict[tuple[int, int], _Bags] = {}  # by stride

    def split(self, size: int) -> Iterator["LazyROIs"]:
        """Parts of at most ``size`` ROIs, which share their convolutions of the feature map."""
        convolved: dict[Tensor, Tensor] = {}
        for rois in self._rois.split(size):
            part = copy.copy(self)
            part._rois = rois
            part._bags = {}
            part._convolved = convolved
            yield part

    def numel(self) -> int:
        """detectron2's ``Conv2d`` asks for this."""
        return len(self._rois)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.conv2d:
            return NotImplemented
        rois, weight, bias, stride, *_ = args
        return rois._convolve(weight, bias, stride)

    def _convolve(self, weight: Tensor, bias: Tensor | None, stride: tuple[int, int]) -> Tensor:
        if stride not in self._bags:
            size = self._features.shape[2:]
            rows, columns = axis_weights(self._rois[:, 1:], size, self._options, stride)
            self._bags[stride] = _bags_of(self._rois[:, 0].long(), rows, columns)
        bags = self._bags[stride]
        table = self._pixel_table(weight)
        pooled = F.embedding_bag(
            bags.pixels, table, bags.offsets, mode="sum", per_sample_weights=bags.weights
        )
        if bias is not None:
            pooled = pooled + bias
        return pooled.view(*bags.shape, len(weight)).permute(0, 3, 1, 2)  # channels_last

    def _pixel_table(self, weight: Tensor) -> Tensor:
        """The convolution of the feature map, with a row for each pixel."""
        known = {} if self._convolved is None else self._convolved
        if weight not in known:
            pixels = self._features.permute(0, 2, 3, 1).flatten(0, 2)
            known[weight] = F.linear(pixels, weight.flatten(1))
        return known[weight]
