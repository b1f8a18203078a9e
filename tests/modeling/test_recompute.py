import copy
import itertools
import pickle
import weakref
from functools import partial

import pytest
import torch
from detectors import FPN_OPTIONS, MASK_OPTIONS, RETINANET_OPTIONS, needs_fsdp, tiny_config
from detectron2.modeling.backbone.resnet import BasicBlock, BottleneckBlock
from detectron2.structures import Boxes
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
    with EventStorage() as storage, torch.jit.optimized_execution(False):
        for batch in itertools.islice(build_train_loader(cfg), 2):
            optimizer.zero_grad()
            with Counted() as counted:
                with torch.autocast("cpu", enabled=amp):
                    loss = sum(wrapped(batch).values())
                loss.backward()
            optimizer.step()
    logged = {name: history.values() for name, history in storage.histories().items()}
    return [unshard(model.state_dict()), logged], counted.convolutions, counted.collectives


def _with_and_without(rank, data, output, norm, mode, amp, *more):
    options = [*more, "MODEL.RESNETS.NORM", norm, "SEED", 1, "DATALOADER.NUM_WORKERS", 0]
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
        in_res5 = 8 if norm == "naiveSyncBN" else 10  # the CPU's head has two as matrix products
        assert recomputed[1] - plain[1] == 1 + 3 * 4 + in_res5  # with the stem and res2 to res4
        assert recomputed[2] == plain[2]


MASK_HEAD = ("MODEL.ROI_MASK_HEAD.NUM_CONV", 2, "MODEL.ROI_MASK_HEAD.NORM", "SyncBN")


@pytest.mark.parametrize(
    "options, more",
    [((*FPN_OPTIONS, *MASK_OPTIONS, *MASK_HEAD), 2 + 1), (RETINANET_OPTIONS, 2 * 3)],
    ids=["mask head", "towers"],
)
def test_heads_that_are_stacks_of_convolutions(shapes, tmp_path, options, more):
    arguments = shapes, tmp_path, "SyncBN", "DDP", False, *options
    for plain, recomputed in run_ranks(2, _with_and_without, *arguments):
        assert identical(recomputed[0], plain[0])
        assert recomputed[2] == plain[2]
        assert recomputed[1] - plain[1] >= 1 + 4 * 4 + more  # the ResNet, and the head


def kept_bytes(forward):
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return forward(), sum(kept.values())


def test_a_c4_head_does_not_keep_its_pooled_rois(shapes):
    heads = build_model(tiny_config(shapes, "", "MODEL.ROI_HEADS.NAME", "Res5ROIHeads")).roi_heads
    recompute_blocks(heads)
    features, boxes = torch.randn(1, 64, 6, 6), Boxes(torch.tensor([[0, 0, 50, 50]] * 10))
    output, kept = kept_bytes(lambda: heads._shared_roi_transform([features], [boxes]))
    assert kept == features.nbytes + 2 * output.nbytes  # the inputs of the second and third block
    pooled, alive = [], []
    heads.pooler.register_forward_hook(
        lambda *args: pooled.append(weakref.ref(args[2].untyped_storage()))
    )
    heads.res5[0].conv2.weight.register_hook(
        lambda _: alive.append(any(ref() is not None for ref in pooled))
    )
    output.sum().backward()
    assert len(pooled) == 3
    assert alive == [False]


def test_transformer_blocks_with_dropout():
    torch.manual_seed(0)
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(2, 5, 8)
    plain = nn.TransformerEncoder(layer, 2)
    recompute_blocks(model := copy.deepcopy(plain))
    (expected, all_kept), (output, kept) = (kept_bytes(partial(m, x)) for m in (plain, model))
    gradients = [
        torch.autograd.grad(y.pow(3).sum(), list(m.parameters()))
        for y, m in ((expected, plain), (output, model))
    ]
    assert identical(*gradients)
    assert kept == 2 * x.nbytes < all_kept / 10


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_block_whose_forward_changes_its_buffers_keeps_its_bits(wrap):
    results = []
    for prepare in (id, recompute_blocks):
        wrap((model := blocks())[1].conv1)
        prepare(model)
        results.append(two_backwards(model)[0])
    assert identical(*results)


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
        assert identical(state, expected)
        assert convolutions == 2 * 6
        assert isinstance(twin[1], NoisyBlock)


def test_a_forward_without_grad_is_unchanged():
    plain, model, x = blocks()[:1], blocks()[:1], torch.randn(2, 4, 6, 6)
    recompute_blocks(model)
    with torch.no_grad():
        assert identical([model(x), model.state_dict()], [plain(x), plain.state_dict()])


def test_a_model_without_blocks_is_refused():
    with pytest.raises(InputError, match="this Linear has none"):
        recompute_blocks(nn.Linear(1, 1))
