"""PreciseBN on layers that do more than call their base class, against a float64 reference."""

import copy
import random
import threading
import tracemalloc
import warnings
from collections import defaultdict
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ranks import error_of, run_ranks
from reference import columns, identical, statistics
from torch import nn
from torch.testing import assert_close

from d2_syncbn import SyncBatchNorm, update_bn_stats
from d2_syncbn.core.precise_bn.estimator import check_layers

WIDTH = 4


class Reference:
    """Batch normalisation by its definition, which notes every value by layer and channel."""

    def __init__(self):
        self.values = defaultdict(list)

    def note(self, layer, x, first_channel=0):
        for channel, row in enumerate(columns(x), first_channel):
            self.values[layer, channel].append(row)

    def normalize(self, layer, x, of_group=None, first_channel=0):
        self.note(layer, x, first_channel)
        values = torch.cat([columns(part) for part in of_group or [x]], 1)
        var, mean = torch.var_mean(values, 1, correction=0)
        channels = slice(first_channel, first_channel + len(mean))
        weight, bias = layer.weight[channels], layer.bias[channels]
        return F.batch_norm(x, mean, var, weight, bias, eps=layer.eps)

    def write(self):
        for (layer, channel), rows in self.values.items():
            var, mean = torch.var_mean(torch.cat(rows), correction=0)
            layer.running_mean[channel] = mean
            layer.running_var[channel] = var


class Plain(nn.BatchNorm2d):
    def expected(self, reference, x, group):
        return reference.normalize(self, x)


class LastAxis(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x.transpose(1, 3)).transpose(1, 3)

    def expected(self, reference, x, group):
        return reference.normalize(self, x.transpose(1, 3)).transpose(1, 3)


class WithoutPadding(nn.BatchNorm2d):
    def forward(self, x):
        return torch.cat([super().forward(x[:, :, :2]), x[:, :, 2:]], 2)

    def expected(self, reference, x, group):
        return torch.cat([reference.normalize(self, x[:, :, :2]), x[:, :, 2:]], 2)


class Supernet(nn.Module):
    """The batch's size chooses the channels, and the last one never runs."""

    def __init__(self, width):
        super().__init__()
        self.bn = nn.BatchNorm2d(width)

    def forward(self, x):
        bn, used = self.bn, slice(len(x) % 2, 3)
        tensors = (bn.running_mean, bn.running_var, bn.weight, bn.bias)
        y = x.clone()
        y[:, used] = F.batch_norm(x[:, used], *(tensor[used] for tensor in tensors), bn.training)
        return y

    def expected(self, reference, x, group):
        y, used = x.clone(), slice(len(x) % 2, 3)
        y[:, used] = reference.normalize(self.bn, x[:, used], first_channel=used.start)
        return y


class LowLevel(nn.BatchNorm2d):
    def forward(self, x):
        buffers = self.running_mean, self.running_var
        return torch.batch_norm(x, self.weight, self.bias, *buffers, True, 0.1, self.eps, False)

    expected = Plain.expected


class Synced(SyncBatchNorm):
    def expected(self, reference, x, group):
        return reference.normalize(self, x, group)


class SyncedLastAxis(nn.SyncBatchNorm):
    def forward(self, x):
        y = super().forward(x.transpose(1, 3)).transpose(1, 3)
        return y + 1 if self.training else y

    def expected(self, reference, x, group):
        group = [part.transpose(1, 3) for part in group]
        return reference.normalize(self, x.transpose(1, 3), group).transpose(1, 3) + 1


class QuantizationAware(nn.Module):
    def __init__(self, width):
        from torch.ao.nn.intrinsic.qat import ConvBn2d
        from torch.ao.quantization import QConfig

        super().__init__()
        self.fused = ConvBn2d(width, width, 1, qconfig=QConfig(nn.Identity, nn.Identity))
        self.fused._enable_slow_path_for_better_numerical_stability = random.random() < 0.7

    def forward(self, x):
        return self.fused(x)

    def expected(self, reference, x, group):
        return reference.normalize(self.fused.bn, F.conv2d(x, self.fused.weight, self.fused.bias))


class Split(nn.Module):
    def __init__(self, width):
        from timm.layers import SplitBatchNorm2d

        super().__init__()
        self.split = SplitBatchNorm2d(width)

    def forward(self, x):
        return self.split(torch.cat([x, x + 10])).chunk(2)[1]

    def expected(self, reference, x, group):
        reference.note(self.split, x)
        return reference.normalize(self.split.aux_bn[0], x + 10)


KINDS = [Plain, LastAxis, WithoutPadding, Supernet, LowLevel, Synced, SyncedLastAxis]
KINDS += [QuantizationAware, *([Split] if find_spec("timm") else [])]


class Outsider:
    """What a LightningModule reaches through its trainer."""

    def __init__(self, path):
        self.cursor = 0
        self.records = []
        self.cache = np.memmap(path, np.float32, "w+", shape=8)
        self.lock = threading.Lock()


class Mixed(nn.Module):
    def __init__(self, seed):
        super().__init__()
        random.seed(seed)
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(kind(WIDTH) for kind in random.choices(KINDS, k=5))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)
        self.register_buffer("seen", torch.zeros(()))
        self.calls = 0
        self.history = {"sizes": []}

    def forward(self, x):
        self.seen += 1
        self.calls += 1
        self.history["sizes"].append(len(x))
        for block in self.blocks:
            x = block(x).tanh()


def batches(seed, rank):
    generator = torch.Generator().manual_seed(10 * seed + rank)
    count = random.Random(10 * seed + rank).randint(rank == 0, 3)
    shapes = [(2 + step + rank, WIDTH, 3 + rank, WIDTH) for step in range(count)]
    return [torch.randn(shape, generator=generator) * (1 + rank) + rank for shape in shapes]


@torch.no_grad()
def expected_statistics(seed, world):
    model, reference = Mixed(seed).double(), Reference()
    data = [batches(seed, rank) for rank in range(world)]
    for step in range(max(map(len, data))):
        group = [own[step].double() for own in data if step < len(own)]
        for block in model.blocks:
            group = [block.expected(reference, x, group).tanh() for x in group]
    reference.write()
    return statistics(model)


def all_else(model):
    tensors = {k: v.clone() for k, v in model.state_dict().items() if "running_" not in k}
    modules = [(type(m), m.training, sorted(vars(m))) for m in model.modules()]
    return tensors, modules, model.calls, copy.deepcopy(model.history), torch.get_rng_state()


def _mixed_passes(rank, seeds, folder):
    results = {}
    for seed in seeds:
        model, data = Mixed(seed), batches(seed, rank)
        outsider = model.outsider = Outsider(folder / f"{seed}-{rank}")

        def loader(outsider=outsider, data=data):
            for batch in data:
                outsider.cache[outsider.cursor] = 1
                outsider.cursor += 1
                outsider.records.append(len(batch))
                yield batch

        before = all_else(model)
        update_bn_stats(model, loader(), None)
        assert identical(all_else(model), before), f"seed {seed}"
        assert outsider.cursor == len(data)
        assert outsider.records == [len(batch) for batch in data]
        assert np.fromfile(folder / f"{seed}-{rank}", np.float32).sum() == len(data)
        results[seed] = statistics(model)
    return results


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch is retiring its quantisation
@pytest.mark.parametrize("world", [1, 2, 3])
def test_any_mix_of_layers_gets_exact_statistics_and_nothing_else_changes(world, tmp_path):
    seeds = range(100 * world, 100 * world + 20)
    results = run_ranks(world, _mixed_passes, seeds, tmp_path)
    for seed in seeds:
        expected = expected_statistics(seed, world)
        assert_close(results[0][seed], expected, check_dtype=False, rtol=1e-4, atol=1e-5)
        for of_rank in results:
            assert identical(of_rank[seed], results[0][seed])


class ByHand(nn.BatchNorm2d):
    def forward(self, x):
        self.running_mean.data.lerp_(x.mean((0, 2, 3)), self.momentum)
        return x


def _unseen_update(rank):
    model = nn.Sequential(nn.BatchNorm2d(WIDTH), ByHand(WIDTH))
    before = statistics(model)
    errors = {
        "trial": error_of(check_layers, model),
        "pass": error_of(update_bn_stats, model, batches(1, 0)[: 1 - rank], None),
    }
    assert identical(statistics(model), before)
    return errors


def test_a_layer_that_updates_its_buffers_by_hand_is_refused_on_every_rank():
    for errors in run_ranks(2, _unseen_update):
        assert "cannot see what 1 (ByHand) normalises" in errors["trial"]
        assert "cannot see what 1 (ByHand) normalises" in errors["pass"]


def test_the_trial_lets_a_layer_pass_that_wants_another_input():
    model = nn.Sequential(LastAxis(7), WithoutPadding(3))
    before = copy.deepcopy(model.state_dict())
    check_layers(model)
    assert identical(model.state_dict(), before)


def test_layers_that_share_their_buffers_get_the_statistics_of_both():
    model = nn.ModuleList([nn.BatchNorm1d(2), nn.BatchNorm1d(2)])
    model[1].running_mean, model[1].running_var = model[0].running_mean, model[0].running_var
    x = torch.randn(9, 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "BN layers were called more than once")
        update_bn_stats(model, [x], 1, forward=lambda m, x: (m[0](x), m[1](x + 2)))
    assert_close(model[1].running_mean, x.mean(0) + 1)


def test_a_forward_that_takes_gradients_gets_those_of_training():
    layer, x, found = nn.BatchNorm1d(3), torch.randn(6, 3), []

    def forward(layer, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            found.extend(torch.autograd.grad(layer(x).exp().sum(), x))

    forward(copy.deepcopy(layer), x)
    update_bn_stats(layer, [x], 1, forward=forward)
    assert_close(found[1], found[0])


@pytest.mark.parametrize("held_as", [lambda file: file, np.asarray, torch.from_numpy])
def test_a_memory_mapped_attribute_is_never_written_to(tmp_path, held_as):
    layer = nn.BatchNorm1d(2)
    file = np.memmap(tmp_path / "cache", np.float32, "w+", shape=4)
    layer.cache = held_as(file)
    layer.counter = torch.from_numpy(np.zeros(1))

    def forward(layer, x):
        file[:] = 7
        layer.counter += 1
        layer(x)

    update_bn_stats(layer, [torch.randn(3, 2)], 1, forward=forward)
    assert np.fromfile(tmp_path / "cache", np.float32).tolist() == [7] * 4
    assert layer.counter.item() == 0


def test_the_data_of_other_objects_is_not_copied(tmp_path):
    layer = nn.BatchNorm1d(2)
    layer.trainer = Outsider(tmp_path / "cache")
    layer.trainer.images = np.zeros(50 << 20, np.uint8)
    update_bn_stats(layer, [torch.randn(3, 2)], 1)  # it loads what the first pass loads
    tracemalloc.start()
    update_bn_stats(layer, [torch.randn(3, 2)], 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20
