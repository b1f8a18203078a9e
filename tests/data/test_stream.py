import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from detectors import tiny_config
from detectron2.data import DatasetMapper
from hypothesis import given
from hypothesis import strategies as st
from ranks import run_ranks
from reference import identical
from torch.utils.data import IterableDataset, SubsetRandomSampler

from d2_syncbn import SAMPLER_REGISTRY, PaddedTrainingSampler, build_train_loader
from d2_syncbn.cli.demo.shapes import draw_dataset


def take(loader, count):
    return list(itertools.islice(loader, count))


@given(st.lists(st.booleans(), min_size=1, max_size=60), st.integers(1, 9), st.integers(0, 3))
def test_an_epoch_is_every_image_and_the_least_padding(groups, batch, epoch):
    size = len(groups)
    count = -(-size // batch)
    sampler = PaddedTrainingSampler(size, total_batch_size=batch, seed=1, group_ids=groups)
    rows = [sampler.global_batch(epoch * count + n).tolist() for n in range(count)]
    assert Counter(sum(rows, [])[:size]) == Counter(range(size))  # noqa: RUF017
    assert all(len(row) == batch for row in rows)
    assert sum(len({groups[i] for i in row}) > 1 for row in rows) <= 1
    assert take(sampler, (epoch + 1) * count * batch)[-batch:] == rows[-1]


def test_repeat_factors_and_weights_hold_on_average_and_seek():
    for options in ({"repeat_factors": [1, 2.5, 0.5, 0]}, {"weights": [2, 5, 1, 0]}):
        stream = take(PaddedTrainingSampler(4, total_batch_size=1, seed=0, **options), 4000)
        assert np.bincount(stream) / 4000 == pytest.approx([0.25, 0.625, 0.125], abs=0.025)
        fresh = PaddedTrainingSampler(4, total_batch_size=1, seed=0, **options)
        assert [fresh.global_batch(n)[0] for n in (3777, 5, 1234)] == [
            stream[n] for n in (3777, 5, 1234)
        ]


def pixels(batches):
    return [
        [(x["image_id"], x["image"], x["instances"].gt_boxes.tensor) for x in b] for b in batches
    ]


def _batches(rank, data, workers):
    np.random.seed(rank)
    return pixels(
        take(build_train_loader(tiny_config(data, "", "DATALOADER.NUM_WORKERS", workers)), 7)
    )


def test_global_batches_are_the_same_pixels_on_1_2_and_4_ranks(shapes):
    [alone] = run_ranks(1, _batches, shapes, 0)
    for world, workers in ((2, 2), (4, 1)):
        shards = run_ranks(world, _batches, shapes, workers)
        assert identical([list(itertools.chain(*parts)) for parts in zip(*shards)], alone)
    samples = list(itertools.chain(*alone))
    assert len({(name, image.shape) for name, image, _ in samples}) > 10  # epochs augment afresh


MODULES_GENERATOR = np.random.RandomState(0)


class _Noisy:
    def __init__(self):
        closed = torch.Generator()
        self.draws = [random.Random().random, np.random.Generator(np.random.Philox()).random]
        self.draws.append(lambda: torch.rand((), generator=closed).item())

    def __call__(self, record):
        return [*(draw() for draw in self.draws), MODULES_GENERATOR.rand()]


def _samples(mapper, workers):
    records = [{"width": 1, "height": 1}] * 5
    options = {"total_batch_size": 2, "num_workers": workers, "seed": 0}
    return list(itertools.chain(*take(build_train_loader(records, mapper=mapper, **options), 6)))


def test_a_mappers_own_generators_draw_alike_with_any_number_of_workers():
    alone = _samples(_Noisy(), 0)
    assert _samples(_Noisy(), 1) == _samples(_Noisy(), 2) == alone
    assert len(set(itertools.chain(*alone))) == 12 * 4
    assert MODULES_GENERATOR.rand() == np.random.RandomState(0).rand()


def test_a_mapper_that_holds_the_global_generators_draws_as_one_that_does_not():
    draws = random.random, np.random.rand
    held = _samples(lambda record: [draw() for draw in draws], 0)
    assert held == _samples(lambda record: [random.random(), np.random.rand()], 0)


def test_resuming_decodes_no_earlier_image_and_leaves_the_generators_alone(shapes):
    cfg, calls = tiny_config(shapes, "", "SEED", -1), []

    def mapper(record):
        calls.append(1)
        return None if random.random() < 0.2 else DatasetMapper(cfg, True)(record)

    first, second = (build_train_loader(cfg, mapper=mapper) for _ in range(2))
    assert not calls
    assert first.state_dict()["seed"] != second.state_dict()["seed"]
    before = random.getstate(), torch.get_rng_state()
    take(first, 20)
    state, calls[:] = first.state_dict(), []
    expected, cost = pixels(take(first, 2)), len(calls)
    second.load_state_dict(state)
    assert identical(pixels(take(second, 2)), expected)
    assert len(calls) == 2 * cost
    assert identical((random.getstate(), torch.get_rng_state()), before)


def _shared_seed(rank, data):
    return build_train_loader(tiny_config(data, "", "SEED", -1)).state_dict()


def test_seed_minus_one_is_shared(shapes):
    first, second = run_ranks(2, _shared_seed, shapes)
    assert first == second
    assert first["seed"] >= 0


@SAMPLER_REGISTRY.register()
def FirstThree(cfg, dataset_dicts):
    return SubsetRandomSampler(range(3))


@pytest.mark.parametrize(
    "overrides, images",
    [
        (("DATALOADER.SAMPLER_TRAIN", "FirstThree"), 3),
        (("DATALOADER.SAMPLER_TRAIN", "TrainingSampler"), 10),
        (("DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler"), 10),
        (
            (
                "DATALOADER.PADDED_SAMPLER.SOURCE",
                "repeat_factor",
                "DATALOADER.REPEAT_THRESHOLD",
                1.0,
            ),
            10,
        ),
    ],
)
def test_samplers_by_name(shapes, overrides, images):
    batches = take(build_train_loader(tiny_config(shapes, "", *overrides)), 8)
    assert len({x["image_id"] for batch in batches for x in batch}) == images


def test_another_configs_folder_replaces_the_first(shapes, tmp_path):
    draw_dataset(tmp_path, {"trainval": 3})
    loaders = [build_train_loader(tiny_config(root, "")) for root in (shapes, tmp_path, shapes)]
    assert [loader.state_dict()["num_images"] for loader in loaders] == [10, 3, 10]


def test_weights_come_from_the_dicts(shapes):
    cfg = tiny_config(shapes, "", "DATALOADER.PADDED_SAMPLER.SOURCE", "weights")
    dicts = [{"width": 2, "height": 1, "sample_weight": weight} for weight in (0, 3, 0)]
    assert set(take(PaddedTrainingSampler(cfg, dicts), 20)) == {1}
    with pytest.raises(ValueError, match="sample_weight"):
        build_train_loader(cfg)


class Counting(IterableDataset):
    def __iter__(self):
        return ({"width": 2, "height": 1, "number": number} for number in itertools.count())


def test_an_iterable_data_set_is_loaded_and_resumed(shapes, tmp_path):
    def numbers(loader, count):
        return [[sample["number"] for sample in batch] for batch in take(loader, count)]

    cfg = tiny_config(shapes, tmp_path, "SOLVER.IMS_PER_BATCH", 2, "DATALOADER.NUM_WORKERS", 0)
    first = build_train_loader(cfg, dataset=Counting(), mapper=dict)
    assert numbers(first, 2) == [[0, 1], [2, 3]]
    second = build_train_loader(Counting(), mapper=None, total_batch_size=2)
    second.load_state_dict(first.state_dict())
    assert numbers(second, 1) == [[4, 5]]
