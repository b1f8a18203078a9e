import copy
import random
import warnings

import numpy as np
import pytest
import torch
from ranks import error_of, run_ranks
from reference import columns, identical, pooled, record_inputs, statistics, worst_error
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from d2_syncbn import SyncBatchNorm, audit_bn, new_sync_group, update_bn_stats


def net(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 1), norm(4), nn.ReLU(), nn.Conv2d(4, 5, 1), norm(5))


def batches(rank, count):
    generator = torch.Generator().manual_seed(rank)
    shapes = [(2 + rank, 3, 4 + step, 5 + 2 * rank) for step in range(count)]
    return [torch.randn(shape, generator=generator) * (1 + rank) + rank for shape in shapes]


def ordinary_forwards(model, data):
    """What reaches the layers in plain training-mode forwards of a float64 copy."""
    model = copy.deepcopy(model).double()
    seen = record_inputs(model)
    for batch in data:
        model(batch.double())
    return seen


class Subclass(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


def _local_layers(rank, norm, lengths, ddp):
    model, calls = net(norm), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    wrapped = DistributedDataParallel(model) if ddp else model
    report = update_bn_stats(wrapped, batches(rank, lengths[rank]), None)
    return statistics(model), report.batches, len(calls)


@pytest.mark.parametrize("norm, ddp", [(nn.BatchNorm2d, True), (Subclass, False)])
def test_ranks_with_different_data_get_the_statistics_of_all_of_it(norm, ddp):
    lengths = [3, 1, 0]
    results = run_ranks(3, _local_layers, norm, lengths, ddp)
    expected = pooled([ordinary_forwards(net(norm), batches(r, n)) for r, n in enumerate(lengths)])
    for rank, (stats, counted, forwards) in enumerate(results):
        assert identical(stats, results[0][0])
        assert worst_error(stats, expected) < 1e-5
        assert (counted, forwards) == (lengths, lengths[rank])


def _synced_layers(rank, norm, lengths, group_size):
    group = new_sync_group(group_size)
    model = net(lambda channels: norm(channels, process_group=group))
    update_bn_stats(model, batches(rank, lengths[rank]), None)
    return statistics(model)


@pytest.mark.parametrize(
    "norm, lengths, group_size",
    [
        (SyncBatchNorm, [3, 1, 0], 3),
        (nn.SyncBatchNorm, [1, 2], 2),
        (SyncBatchNorm, [3, 2, 1, 0], 2),
    ],
)
def test_a_rank_that_ran_out_has_no_weight_in_synced_layers(norm, lengths, group_size):
    results = run_ranks(len(lengths), _synced_layers, norm, lengths, group_size)
    data, seen = [batches(rank, length) for rank, length in enumerate(lengths)], []
    for start in range(0, len(lengths), group_size):
        for step in range(max(lengths)):
            # The convolutions are 1x1, so a group's images can be joined as one row of pixels.
            parts = [columns(d[step]) for d in data[start : start + group_size] if step < len(d)]
            if parts:
                seen.append(ordinary_forwards(net(), [torch.cat(parts, 1)[None, :, None]]))
    for stats in results:
        assert identical(stats, results[0])
        assert worst_error(stats, pooled(seen)) < 1e-5


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(2, 64, 300, 400), (2, 1024, 38, 50), (250, 512, 7, 7)])
@pytest.mark.parametrize("mean, tolerance", [(3, 1e-5), (1000, 1e-3)])
def test_accuracy_on_padded_batches_of_the_recipe(shape, channels_last, mean, tolerance):
    torch.manual_seed(0)
    x = torch.randn(shape) + mean
    x[1:, :, shape[2] // 2 :] = mean + 0.37
    layer = nn.BatchNorm2d(shape[1])
    update_bn_stats(layer, [x.to(memory_format=torch.channels_last) if channels_last else x], 1)
    assert worst_error(statistics(layer), pooled([{"": [columns(x)]}])) < tolerance


@pytest.mark.parametrize(
    "norm, shape",
    [(nn.BatchNorm1d, (3,)), (nn.BatchNorm1d, (3, 7)), (nn.BatchNorm3d, (3, 2, 3, 4))],
)
def test_other_dimensions_with_empty_and_single_batches(norm, shape):
    data = [torch.randn(count, *shape) + count for count in (5, 0, 1)]
    layer = norm(3)
    update_bn_stats(layer, data, 3)
    assert worst_error(statistics(layer), pooled([{"": list(map(columns, data))}])) < 1e-5


def test_a_constant_channel_has_no_negative_variance():
    layer = nn.BatchNorm2d(3)
    update_bn_stats(layer, [torch.full((4, 3, 150, 150), 1234.567)] * 2, 2)
    assert ((layer.running_var >= 0) & (layer.running_var < 1e-6)).all()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.sometimes, self.never, self.frozen = (nn.BatchNorm2d(3) for _ in range(4))
        self.untracked = nn.BatchNorm2d(3, track_running_stats=False)
        self.frozen.eval()

    def forward(self, x, use):
        self.untracked(self.frozen(self.twice(x) + self.twice(2 * x + 1)))
        return self.sometimes(x) if use else x


def _branches(rank):
    model = Branches()
    seen = record_inputs(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = update_bn_stats(model, batches(rank, 2), 5, forward=lambda m, x: m(x, rank == 1))
    return statistics(model), dict(seen), report, [str(warning.message) for warning in caught]


def test_reused_unused_frozen_and_one_sided_layers():
    results = run_ranks(2, _branches)
    expected = pooled([seen for _, seen, _, _ in results])
    for stats, _, report, messages in results:
        assert worst_error(stats, {n: expected[n] for n in ("twice", "sometimes")}) < 1e-5
        assert identical([stats["never"], stats["frozen"]], [(torch.zeros(3), torch.ones(3))] * 2)
        assert (report.skipped, report.reused) == (["never"], ["twice"])
        for text in ("CycleBatchNormList", "reached never", "after 2 of 5 batches"):
            assert sum(text in message for message in messages) == 1


def test_non_finite_batches_are_left_out():
    good, bad = torch.randn(4, 3), torch.full((4, 3), torch.inf)
    layer = nn.BatchNorm1d(3)
    with pytest.warns(UserWarning, match="not finite"):
        assert update_bn_stats(layer, [bad, good, bad * 0], 3).non_finite == {"": 2}
        assert update_bn_stats(layer, [bad], 1).skipped == [""]
    assert worst_error(statistics(layer), pooled([{"": [columns(good)]}])) < 1e-5


def test_autocast():
    model = net()
    seen = record_inputs(model)
    with torch.autocast("cpu", torch.bfloat16):
        update_bn_stats(model, batches(1, 2), 2)
    assert worst_error(statistics(model), pooled([seen])) < 1e-5


def test_a_compiled_model():
    model, data = net(), batches(1, 2)
    compiled = torch.compile(model, backend="aot_eager")
    compiled(data[0])
    update_bn_stats(compiled, data, 2)
    assert worst_error(statistics(model), pooled([ordinary_forwards(model, data)])) < 1e-5


def _noisy_loader(fail):
    for batch in batches(0, 2):
        yield batch + random.random() + np.random.rand() + torch.rand(())
    if fail:
        raise OSError("truncated.jpg")


@pytest.mark.parametrize("fail", [False, True])
def test_it_leaves_no_trace(fail):
    model = nn.Sequential(nn.utils.spectral_norm(nn.Conv2d(3, 3, 1)), net(), nn.Dropout())
    layer = model[1][1]

    def trace():
        state = {k: v.clone() for k, v in model.state_dict().items() if fail or "running" not in k}
        modules = [(m.training, len(m._forward_pre_hooks)) for m in model.modules()]
        rng = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()
        return state, modules, rng, layer.momentum, [b.data_ptr() for b in model.buffers()]

    before = trace()
    error = error_of(update_bn_stats, model, _noisy_loader(fail), None)
    assert error == ("OSError: truncated.jpg" if fail else "no error")
    assert identical(trace(), before)
    assert bool(layer.running_mean.any()) != fail


class Momentum(nn.Module):
    """Its forward moves a frozen copy, counts its calls and fills a cache."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.calls = net(), net().requires_grad_(False), 0

    def forward(self, x):
        for key in self.key.parameters():
            key.data = key.data / 2
        self.calls, self.cached = self.calls + 1, x
        return self.query(x), self.key(x)


def test_frozen_parameters_and_attributes_are_put_back():
    update_bn_stats(model := Momentum(), batches(0, 2), None)
    assert identical(list(model.key.parameters()), list(net().parameters()))
    assert model.calls == 0
    assert not hasattr(model, "cached")
    assert model.query[1].running_mean.any()


def _errors(rank):
    def mismatched():
        model = net()
        model[1].train(rank == 0)
        update_bn_stats(model, batches(rank, 1), 1)

    synced, local = net(SyncBatchNorm), net()
    errors = [
        error_of(update_bn_stats, synced, _noisy_loader(rank == 1), None),
        error_of(update_bn_stats, local, [torch.ones(2, 3 + rank, 2, 2)], 1),
        error_of(mismatched),
        error_of(update_bn_stats, local, [], 1),
        error_of(update_bn_stats, local, batches(0, 1), 1 - rank),
    ]
    return errors, [statistics(synced), statistics(local)]


def test_an_error_on_one_rank_is_raised_on_all_and_changes_nothing():
    causes = ["truncated.jpg", "channels", "same BN layers", "no batch", "num_iters is 0"]
    for errors, stats in run_ranks(2, _errors):
        for error, cause in zip(errors, causes):
            assert cause in error
        assert identical(stats, [statistics(net())] * 2)


def _not_all_ranks(rank):
    alone, paired, pair = net(SyncBatchNorm), net(), new_sync_group(ranks=[[0], [1, 2]])
    if rank == 0:
        update_bn_stats(alone, batches(0, 2), 2, sync=False)
    else:
        update_bn_stats(paired, batches(rank, 2), 2, process_group=pair)
    return statistics(paired if rank else alone)


def test_a_caller_on_one_rank_and_a_subgroup():
    results = run_ranks(3, _not_all_ranks)
    seen = [ordinary_forwards(net(), batches(rank, 2)) for rank in range(3)]
    assert worst_error(results[0], pooled(seen[:1])) < 1e-5
    assert worst_error(results[2], pooled(seen[1:])) < 1e-5


def _progress(rank):
    import contextlib
    import io

    with contextlib.redirect_stderr(io.StringIO()) as text:
        update_bn_stats(net(), batches(rank, 2), 2, "tqdm")
    return text.getvalue()


def test_only_rank_0_shows_progress():
    first, second = run_ranks(2, _progress)
    assert "2/2" in first
    assert "<00:00" in first
    assert not second


def _audit(rank):
    model = net()
    same, wrapped = audit_bn(model), DistributedDataParallel(model)
    model[4].running_var[2] = 4 + rank
    model[4].running_mean[2] = rank
    return same, audit_bn(wrapped)


def test_audit_names_the_layers_and_their_spread():
    for same, different in run_ranks(2, _audit):
        assert same.identical
        assert not different.identical
        assert different.differing_layers == ["4"]
        assert different.spread["4"] == pytest.approx((0.5, 0.25))
        assert "1 of 2 layers" in str(different)
        assert "2.50e-01" in str(different)


def _classifier(rank):
    from torchvision.models import resnet18

    from d2_syncbn import convert_sync_batchnorm

    model = DistributedDataParallel(convert_sync_batchnorm(resnet18(num_classes=3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = [(torch.randn(3 + rank, 3, 48, 48) + rank, torch.arange(3 + rank) % 3)] * 2
    nn.functional.cross_entropy(model(data[0][0]), data[0][1]).backward()
    optimizer.step()
    seen = record_inputs(model)
    update_bn_stats(model, data, 2, forward=lambda model, batch: model(batch[0]))
    return statistics(model), dict(seen)


def test_a_torchvision_classifier_in_a_plain_ddp_loop():
    (first, seen), (second, other) = run_ranks(2, _classifier)
    assert identical(first, second)
    assert worst_error(first, pooled([seen, other])) < 1e-5


def test_what_a_forward_changes_deep_in_an_attribute_is_put_back():
    class Remembering(nn.BatchNorm1d):
        def forward(self, x):
            self.history.append(1)
            self.options["seen"]["count"] += 1
            self.array += torch.rand((), generator=self.generator).item()
            return super().forward(x)

    model = Remembering(2)
    model.history, model.options = (history := [0]), {"seen": {"count": 0}}
    model.array, model.generator = torch.zeros(2).numpy(), (generator := torch.Generator())
    state = generator.get_state()
    update_bn_stats(model, [torch.randn(4, 2) + 5] * 2, 2)
    assert model.history is history
    assert history == [0]
    assert model.options == {"seen": {"count": 0}}
    assert not model.array.any()
    assert torch.equal(generator.get_state(), state)
    assert model.running_mean.min() > 2
