"""A backward of torchvision's ROIAlign that makes no atomic adds.

Bilinear sampling is separable. If the rows of A and B hold each bin's weights along the two axes,
an ROI's output is ``A X B'`` for a feature map X. So X's gradient is the sum of ``A' G B`` over the
ROIs, and matrix products add that up in a fixed order.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from .forms import widened

# The most values that one intermediate tensor of the backward holds: 256 MiB in float32.
MAX_VALUES = 2**26
# Adaptive samples are more than half a pixel apart, so at most four lie within a pixel's reach.
# One more on each side allows for rounding.
_SAMPLES_IN_REACH = 6


class ROIAlignOptions(NamedTuple):
    scale: float
    height: int
    width: int
    sampling_ratio: int
    aligned: bool


def roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    scale: float,
    pooled_height: int,
    pooled_width: int,
    images: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """The kernel of ``torchvision::_roi_align_backward``. It makes one host sync, to sort ROIs."""
    options = ROIAlignOptions(scale, pooled_height, pooled_width, sampling_ratio, aligned)
    shape = torch.Size([images, channels, height, width])
    return _features_gradient(widened(grad), widened(rois), shape, options).to(grad.dtype)


def _features_gradient(
    grad: Tensor, rois: Tensor, shape: torch.Size, options: ROIAlignOptions
) -> Tensor:
    result = grad.new_zeros(shape)
    images, order = rois[:, 0].long().sort(stable=True)
    image_of = images.tolist()
    samples = max(options.sampling_ratio, _SAMPLES_IN_REACH)
    # `_bin_weights` keeps several tensors of this size alive, so each gets a quarter of the limit.
    per_roi = samples * max(options.height * shape[2], options.width * shape[3])
    block = max(1, MAX_VALUES // (4 * per_roi))
    for first in range(0, len(image_of), block):
        chosen = order[first : first + block]
        rows, columns = axis_weights(rois[chosen, 1:], shape[2:], options)
        end = 0
        for image, run in groupby(image_of[first : first + block]):
            start = end
            end += len(list(run))
            _add_rois(result[image], grad, chosen[start:end], rows[start:end], columns[start:end])
    return result


def _add_rois(total: Tensor, grad: Tensor, chosen: Tensor, rows: Tensor, columns: Tensor) -> None:
    """Add ``A' G B`` of the ``chosen`` ROIs to one image's (C, H, W) gradient."""
    count, bins, height = rows.shape
    width = columns.shape[2]
    channels = max(1, MAX_VALUES // (max(count * bins, height) * max(width, grad.shape[3])))
    for part, part_grad in zip(total.split(channels), grad.split(channels, dim=1)):
        by_row = part_grad.transpose(1, 2).index_select(0, chosen).flatten(1, 2)
        spread = torch.bmm(by_row, columns).view(count * bins, -1)  # G B, with the ROIs stacked
        summed = rows.flatten(0, 1).T @ spread
        part += summed.view(height, -1, width).transpose(0, 1)


def axis_weights(
    boxes: Tensor, size: Sequence[int], options: ROIAlignOptions, stride: Sequence[int] = (1, 1)
) -> tuple[Tensor, Tensor]:
    """A and B for (ROIs, 4) boxes on a map of that height and width, for each ``stride``-th bin."""
    x0, y0, x1, y1 = (boxes * options.scale - (0.5 if options.aligned else 0.0)).unbind(1)
    rows = _bin_weights(y0, y1, options.height, stride[0], size[0], options)
    columns = _bin_weights(x0, x1, options.width, stride[1], size[1], options)
    return rows, columns


def _bin_weights(
    low: Tensor, high: Tensor, bins: int, stride: int, size: int, options: ROIAlignOptions
) -> Tensor:
    """The (ROIs, bins, size) weights of one axis's pixels, for ROIs from ``low`` to ``high``."""

    def count_to(end: int) -> Tensor:
        return torch.arange(end, dtype=low.dtype, device=low.device)

    length = high - low if options.aligned else (high - low).clamp(min=1)
    # CUDA divides by a Python number through its reciprocal, which could change the ceiling below.
    bin_size = (length / torch.full_like(length, bins)).view(-1, 1, 1, 1)
    bin_start = low.view(-1, 1, 1, 1) + count_to(bins)[::stride].view(-1, 1, 1) * bin_size
    pixel = count_to(size).view(-1, 1)
    if options.sampling_ratio > 0:
        samples = torch.full_like(bin_size, options.sampling_ratio)
        index = count_to(options.sampling_ratio)
    else:
        samples = bin_size.ceil()
        first = (pixel - 1 - bin_start) * (samples / bin_size) - 0.5
        index = first.floor().clamp(min=0) + count_to(_SAMPLES_IN_REACH)
    position = bin_start + (index + 0.5) * bin_size / samples
    # A sample up to one pixel outside the map counts as lying on its edge.
    counts = (index < samples) & (position >= -1) & (position <= size)
    weight = (1 - (position.clamp(0, size - 1) - pixel).abs()).clamp(min=0)
    return torch.where(counts, weight / samples, 0).sum(-1)
