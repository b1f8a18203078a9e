"""PaddedSampler in torchdata's StatefulDataLoader, beside torch's DistributedSampler."""

import itertools

import pytest
from torch.utils.data import DistributedSampler, RandomSampler

from d2_syncbn import PaddedSampler

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital.*")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

DATA = range(23)
SAMPLERS = {
    "ours": lambda: PaddedSampler(RandomSampler(DATA), 2, 1),
    "torch": lambda: DistributedSampler(DATA, 2, 1),
}
OPTIONS = [
    {"batch_size": 2},
    {"batch_size": None},
    {"batch_size": 5, "drop_last": True},
    {"batch_size": 2, "num_workers": 1},
    {"batch_size": 2, "num_workers": 1, "snapshot_every_n_steps": 4, "persistent_workers": True},
]


def epoch_of(loader, epoch, limit=None):
    loader.sampler.set_epoch(epoch)
    return list(itertools.islice(loader, limit))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("stop_after", [1, None])
def test_a_resumed_script_sees_the_batches_of_an_unbroken_one(name, options, stop_after):
    def new_loader():
        collate = list if options["batch_size"] else int
        return StatefulDataLoader(DATA, sampler=SAMPLERS[name](), collate_fn=collate, **options)

    unbroken = new_loader()
    expected = [batch for epoch in range(3) for batch in epoch_of(unbroken, epoch)]
    first, resumed = new_loader(), new_loader()
    batches = epoch_of(first, 0, stop_after)
    resumed.load_state_dict(first.state_dict())
    for epoch in range(0 if stop_after else 1, 3):
        batches += epoch_of(resumed, epoch)
    assert batches == expected
