import pytest
from torch import nn

from d2_syncbn import SyncBatchNorm
from d2_syncbn.core.batch_norm.kinds import is_synced, weighting_of


class NoSyncBN(nn.BatchNorm2d):
    pass


class NaiveSyncBatchNorm(nn.BatchNorm2d):
    """A user's class that shares its name with detectron2's."""


class Shared(nn.SyncBatchNorm):
    pass


def test_a_class_name_does_not_make_a_layer_synced():
    assert not is_synced(NoSyncBN(4))
    assert not is_synced(NaiveSyncBatchNorm(4))
    assert weighting_of(NaiveSyncBatchNorm(4)) == "elements"
    assert is_synced(Shared(4))
    assert is_synced(SyncBatchNorm(4))


def test_detectron2s_naive_layer_and_its_subclasses_are_synced():
    class Mine(pytest.importorskip("detectron2.layers").NaiveSyncBatchNorm):
        pass

    assert is_synced(Mine(4))
    assert weighting_of(Mine(4, stats_mode="N")) == "samples"
