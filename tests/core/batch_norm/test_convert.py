import copy

import pytest
import torch
from ranks import run_ranks
from reference import bn_layers, identical, statistics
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
    assert [type(model[n]) for n in (1, 3, 5)] == [SyncBatchNorm] * 3
    assert model[1] is model[2]
    assert all(a is b for a, b in zip(parameters, model.parameters()))
    assert not model[1].training
    assert not model[1].weight.requires_grad
    assert model[3].training
    assert_close(model(x), original(x))
    assert len(calls) == 4
    assert_close(model.state_dict(), original.state_dict())


def test_naive_layers_keep_their_weighting():
    get_norm = pytest.importorskip("detectron2.layers").get_norm
    layers = [get_norm(name, 4) for name in ("naiveSyncBN", "naiveSyncBN_N", "SyncBN")]
    weightings = [convert_sync_batchnorm(layer).weighting for layer in layers]
    assert weightings == ["ranks", "samples", "elements"]


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_layer_with_its_own_forward_is_refused_by_name():
    model = nn.ModuleDict({"plain": nn.BatchNorm2d(4), "fused": Doubling(4)})
    with pytest.raises(ValueError, match=r"fused \(Doubling\)"):
        convert_sync_batchnorm(model)
    assert type(model["plain"]) is nn.BatchNorm2d


def _timm_model(name):
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3).double()
    for layer in bn_layers(model).values():
        nn.init.uniform_(layer.weight, 0.5, 1.5)  # some start at zero
    return model, torch.randn(5, 3, 32, 32, dtype=torch.float64)


def _timm_step(rank, name):
    model, x = _timm_model(name)
    y = convert_sync_batchnorm(model)(x.split([2, 3])[rank])
    y.square().sum().backward()
    return y.detach(), next(model.parameters()).grad, statistics(model)


@pytest.mark.parametrize("name", ["efficientnet_b0", "regnety_002"])
@pytest.mark.slow
def test_timm_models_convert_and_revert(name):
    timm = pytest.importorskip("timm")
    (y0, grad0, stats), (y1, grad1, _) = run_ranks(2, _timm_step, name)
    plain, x = _timm_model(name)
    y = plain(x)
    y.square().sum().backward()
    expected = [y.detach(), next(plain.parameters()).grad, statistics(plain)]
    assert_close([torch.cat([y0, y1]), grad0 + grad1, stats], expected)

    y = plain.eval()(x)
    for model in (copy.deepcopy(plain), timm.layers.convert_sync_batchnorm(copy.deepcopy(plain))):
        model = convert_sync_batchnorm(model)
        assert all(isinstance(m, SyncBatchNorm) for m in bn_layers(model).values())
        assert list(model.state_dict()) == list(plain.state_dict())
        assert torch.equal(model(x), y)
        model = revert_sync_batchnorm(model)
        assert all(type(m) is type(plain.get_submodule(n)) for n, m in model.named_modules())
        assert torch.equal(model(x), y)


@pytest.mark.parametrize("kind", [SyncBatchNorm, nn.SyncBatchNorm])
@pytest.mark.parametrize("conv, dims", [(nn.Conv1d, 1), (nn.Conv2d, 2), (nn.Conv3d, 3)])
def test_a_reverted_model_fuses_and_traces(kind, conv, dims):
    from torch.ao.quantization import fuse_modules
    from torch.fx.experimental.optimization import fuse
    from torchvision.models.feature_extraction import create_feature_extractor

    # The last layer follows a convolution of its width, but gets (N, C) input.
    model = nn.Sequential(conv(3, 4, 2), kind(4), nn.ReLU(), conv(4, 4, 2), nn.Flatten(), kind(4))
    x = torch.randn(5, 3, *[3] * dims)
    model(x)
    expected = model.eval()(x)
    model = revert_sync_batchnorm(model)
    for fused in (fuse_modules(model, ["0", "1", "2"]), fuse(model)):
        assert "1" not in bn_layers(fused)
        assert_close(fused(x), expected)
    assert_close(create_feature_extractor(model, {"5": "last"})(x)["last"], expected)


def test_the_norm_inside_detectron2s_conv_reverts_to_batch_norm_2d():
    conv = pytest.importorskip("detectron2.layers").Conv2d(3, 4, 1, norm=SyncBatchNorm(4))
    assert type(revert_sync_batchnorm(conv).norm) is nn.BatchNorm2d


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_reverted_model_scripts_and_exports():
    model, x = convert_sync_batchnorm(net()), torch.randn(5, 3, 2, 2)
    model(x)
    expected, state = model.eval()(x), model.state_dict()
    model = revert_sync_batchnorm(model)
    assert (type(model[1]), type(model[4])) == (nn.BatchNorm2d, nn.BatchNorm1d)
    assert identical(model.state_dict(), state)
    assert_close(torch.jit.script(model)(x), expected)
    assert_close(torch.export.export(model, (x,)).module()(x), expected)


def test_timms_freeze_and_converter_keep_the_activations():
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_efficientnet").double().eval()
    x = torch.randn(2, 3, 32, 32, dtype=torch.float64)
    expected = model(x)
    converted = convert_sync_batchnorm(model)
    assert_close(timm.layers.convert_sync_batchnorm(copy.deepcopy(converted)).eval()(x), expected)
    timm.utils.freeze(converted)
    assert not any(isinstance(module, SyncBatchNorm) for module in converted.modules())
    assert_close(converted(x), expected)


def test_a_feature_extractor_keeps_the_layers():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    plain = net()
    synced = convert_sync_batchnorm(copy.deepcopy(plain))
    extractor = extraction.create_feature_extractor(synced, {"2": "features"})
    x = torch.randn(5, 3, 2, 2)
    for training in (True, False):
        assert_close(extractor.train(training)(x)["features"], plain.train(training)[:3](x))
    assert extractor.get_submodule("2") is synced[2]
