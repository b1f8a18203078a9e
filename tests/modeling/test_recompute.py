import copy
import itertools
import pickle

import pytest
import torch
from detectors import needs_fsdp, tiny_config
from detectron2.modeling.backbone.resnet import BasicBlock, BottleneckBlock
from detectron2.utils.events import EventStorage
from ranks import run_ranks
from reference import identical
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from d2_syncbn import build_train_loader, convert_sync_batchnorm
from d2_syncbn.core.errors import InputError
from d2_syncbn.engine.parallel import parallelize, unshard
from d2_syncbn.modeling.build import build_model
from d2_syncbn.modeling.recompute import recompute_blocks


class Counted(TorchDispatchMode):
    convolutions = collectives = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.convolutions += func is torch.ops.aten.convolution.default
        self.collectives += func.namespace == "c10d"
        return func(*args, **(kwargs or {}))


def _train(cfg, recompute, mode, amp):
    torch.manual_seed(0)
    model = build_model(cfg)
    if recompute:
        recompute_blocks(model)
    wrapped = parallelize(model, mode)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with EventStorage():
        for batch in itertools.islice(build_train_loader(cfg), 2):
            optimizer.zero_grad()
            with Counted() as counted:
                with torch.autocast("cpu", enabled=amp):
                    loss = sum(wrapped(batch).values())
                loss.backward()
            optimizer.step()
    return unshard(model.state_dict()), counted.convolutions, counted.collectives


def _with_and_without(rank, data, output, norm, mode, amp):
    options = ["MODEL.RESNETS.NORM", norm, "SEED", 1, "DATALOADER.NUM_WORKERS", 0]
    cfg = tiny_config(data, output, *options)
    return [_train(cfg, recompute, mode, amp) for recompute in (False, True)]


@pytest.mark.parametrize(
    "norm, mode, amp",
    [
        ("naiveSyncBN", "DDP", False),
        ("SyncBN", "DDP", True),
        ("BN", "DDP", False),
        pytest.param("naiveSyncBN", "FSDP", False, marks=needs_fsdp),
    ],
)
def test_training_keeps_its_bits_and_its_collectives(shapes, tmp_path, norm, mode, amp):
    for plain, recomputed in run_ranks(2, _with_and_without, shapes, tmp_path, norm, mode, amp):
        assert identical(recomputed[0], plain[0])
        assert recomputed[1] - plain[1] == 1 + 3 * 4 + 10  # the stem, res2 to res4, and res5
        assert recomputed[2] == plain[2]


class NoisyBlock(BasicBlock):
    def forward(self, x, *, rate=0.5):
        return nn.functional.dropout(super().forward(x), rate)


def blocks():
    torch.manual_seed(0)
    synced = convert_sync_batchnorm(BottleneckBlock(4, 8, bottleneck_channels=2, norm="BN"))
    return nn.Sequential(synced, NoisyBlock(8, 8, norm="BN"))


def two_backwards(model):
    torch.manual_seed(1)
    x = torch.randn(2, 4, 6, 6).contiguous(memory_format=torch.channels_last)
    loss = model[1](model[0](x), rate=0.2).square().sum()
    with Counted() as counted:
        loss.backward(retain_graph=True)
        loss.backward()
    return [model.state_dict(), [p.grad for p in model.parameters()]], counted.convolutions


def test_copies_of_a_users_blocks_recompute_too():
    model, (expected, _) = blocks(), two_backwards(blocks())
    recompute_blocks(model)
    recompute_blocks(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        state, convolutions = two_backwards(twin)
        assert identical(state, expected) and convolutions == 2 * 6
        assert isinstance(twin[1], NoisyBlock)


def test_a_forward_without_grad_is_unchanged():
    plain, model, x = blocks()[:1], blocks()[:1], torch.randn(2, 4, 6, 6)
    recompute_blocks(model)
    with torch.no_grad():
        assert identical([model(x), model.state_dict()], [plain(x), plain.state_dict()])


def test_a_model_without_blocks_is_refused():
    with pytest.raises(InputError, match="this Linear has none"):
        recompute_blocks(nn.Linear(1, 1))
