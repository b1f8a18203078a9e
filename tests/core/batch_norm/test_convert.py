import copy

import pytest
import torch
from reference import identical
from torch import nn
from torch.testing import assert_close

from d2_syncbn import SyncBatchNorm, convert_sync_batchnorm, revert_sync_batchnorm


def net():
    layers = [nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, 1e-3, 0.3), nn.SyncBatchNorm(4), nn.Flatten()]
    return nn.Sequential(*layers, nn.BatchNorm1d(16, affine=False))


def test_conversion_keeps_parameters_modes_hooks_and_sharing():
    model, calls = net(), []
    model[1].eval().weight.requires_grad_(False)
    model[1].register_forward_hook(lambda *_: calls.append(1))
    model.insert(2, model[1])
    parameters, original, x = (
        list(model.parameters()),
        copy.deepcopy(model),
        torch.randn(5, 3, 2, 2),
    )
    assert convert_sync_batchnorm(model) is model
    assert [type(model[n]) for n in (1, 3, 5)] == [SyncBatchNorm] * 3 and model[1] is model[2]
    assert all(a is b for a, b in zip(parameters, model.parameters()))
    assert not model[1].training and not model[1].weight.requires_grad and model[3].training
    assert_close(model(x), original(x))
    assert len(calls) == 4
    assert_close(model.state_dict(), original.state_dict())


def test_naive_layers_keep_their_weighting():
    from detectron2.layers import get_norm

    layers = [get_norm(name, 4) for name in ("naiveSyncBN", "naiveSyncBN_N", "SyncBN")]
    weightings = [convert_sync_batchnorm(layer).weighting for layer in layers]
    assert weightings == ["ranks", "samples", "elements"]


def test_a_layer_with_its_own_forward_is_refused_by_name():
    timm = pytest.importorskip("timm.layers")
    model = nn.ModuleDict({"plain": nn.BatchNorm2d(4), "fused": timm.BatchNormAct2d(4)})
    with pytest.raises(ValueError, match=r"fused \(BatchNormAct2d\)"):
        convert_sync_batchnorm(model)
    assert type(model["plain"]) is nn.BatchNorm2d


def test_a_reverted_model_scripts_and_exports():
    model, x = convert_sync_batchnorm(net()), torch.randn(5, 3, 2, 2)
    model(x)
    expected, state = model.eval()(x), model.state_dict()
    model = revert_sync_batchnorm(model)
    assert (type(model[1]), type(model[4])) == (nn.BatchNorm2d, nn.BatchNorm1d)
    assert identical(model.state_dict(), state)
    assert_close(torch.jit.script(model)(x), expected)
    assert_close(torch.export.export(model, (x,)).module()(x), expected)
