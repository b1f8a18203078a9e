"""The moments that a pass has measured for each BN layer, which is known by its buffers' memory."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ..batch_norm.kinds import BatchNorm
from ..batch_norm.moments import Moments, merge
from ..batch_norm.portable import Local, Portable
from ..state.values import unequal


def _channels_in(buffer: Tensor, view: Tensor | None) -> range | None:
    """The channels of ``buffer`` that ``view`` is a slice of, or None if it is none."""
    if view is buffer:
        return range(len(buffer))
    if view is None or view.dim() != 1 or view.untyped_storage() is not buffer.untyped_storage():
        return None
    start = (view.storage_offset() - buffer.storage_offset()) // buffer.stride(0)
    step = max(view.stride(0) // buffer.stride(0), 1)
    channels = range(start, start + step * len(view), step)
    return channels if channels and start >= 0 and channels[-1] < len(buffer) else None


class LayerStatistics:
    """One pair of buffers, and the moments of each slice of them that the operator was given."""

    def __init__(self, mean: Tensor, var: Tensor) -> None:
        self.mean = mean
        self.var = var
        self.non_finite = mean.new_zeros((), dtype=torch.int64)  # calls that were left out
        self._by_slice: dict[range, Moments] = {}

    def add(self, channels: range, path: Portable, local: Local) -> None:
        if channels not in self._by_slice:
            self._by_slice[channels] = Moments.empty(len(channels), local.mean.device)
        path.accumulate(self._by_slice[channels], self.non_finite, local)

    def moments(self) -> Moments:
        """Those of all slices together, on the CPU. Each channel has a weight of its own."""
        total = Moments(*torch.zeros(3, len(self.mean), dtype=torch.float64, device="cpu"))
        for channels, moments in self._by_slice.items():
            index = slice(channels.start, channels.stop, channels.step)
            earlier = Moments(*(part[index] for part in total))
            merged = merge(earlier, Moments(*(part.cpu() for part in moments)))
            for part, value in zip(earlier, merged):
                part.copy_(value)
        return total


class StatisticsTable:
    """``by_name`` has each layer's statistics. Layers that share their buffers share those too."""

    def __init__(self, layers: Mapping[str, BatchNorm]) -> None:
        self._layers = layers
        self._by_storage: dict[torch.UntypedStorage, list[LayerStatistics]] = defaultdict(list)
        self.by_name: dict[str, LayerStatistics] = {}
        self._before: dict[str, Tensor] = {}
        for name, layer in layers.items():
            assert layer.running_mean is not None
            assert layer.running_var is not None
            siblings = self._by_storage[layer.running_mean.untyped_storage()]
            tied = [other for other in siblings if other.mean is layer.running_mean]
            if not tied:
                siblings.append(LayerStatistics(layer.running_mean, layer.running_var))
            self.by_name[name] = (tied or siblings)[-1]
            self._before[name] = _buffers_of(layer)

    def find(self, mean: Tensor | None, var: Tensor | None) -> tuple[LayerStatistics, range] | None:
        """The layer whose running statistics these are, and their channels in it."""
        if mean is None:
            return None
        for statistics in self._by_storage.get(mean.untyped_storage(), ()):
            channels = _channels_in(statistics.mean, mean)
            if channels is not None and channels == _channels_in(statistics.var, var):
                return statistics, channels
        return None

    def changed_layers(self) -> list[str]:
        """Those whose running statistics have been written to. This waits for the GPU."""
        pairs = [(_buffers_of(layer), self._before[name]) for name, layer in self._layers.items()]
        return [name for name, differs in zip(self._layers, unequal(pairs)) if differs]


def _buffers_of(layer: BatchNorm) -> Tensor:
    assert layer.running_mean is not None
    assert layer.running_var is not None
    return torch.cat([layer.running_mean, layer.running_var])
