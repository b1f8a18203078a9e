"""Offloading changes nothing of what autograd means, whatever a model does."""

import random

import pytest
import torch
import torch.nn.functional as F
from ranks import error_of
from reference import identical
from torch import nn
from torch.utils.checkpoint import checkpoint

from d2_syncbn.core.memory import offloader as offloading_module
from d2_syncbn.core.memory.offloader import ActivationOffloader
from d2_syncbn.core.memory.saved_tensors import hook_unshared

WIDTH = 8


class Block(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit = habit
        self.conv = nn.Conv2d(WIDTH, WIDTH, 1)
        self.scale = nn.Parameter(torch.ones(1))
        self.u = nn.Parameter(torch.randn(WIDTH, 16, 16), requires_grad=False)

    def forward(self, x):
        return self.habit(self, x)


def plain(block, x):
    return block.conv(x).relu_()


def views(block, x):
    first, second = block.conv(x).transpose(2, 3).chunk(2, 1)
    return torch.cat([first * second, second.sin()], 1)


def in_place(block, x):
    y = block.conv(x)
    y[:, :2].mul_(block.scale)
    return y.add_(x).tanh()


def state_through_data(block, x):
    block.u.data = block.u.data.roll(1)
    return block.conv(x) * block.u


def input_through_data(block, x):
    x = x * 2
    y = x.sin()
    z = block.conv(y)
    x.data = x.data.sign()
    return z


class OwnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight, None)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight, _ = ctx.saved_tensors
        weight.grad = (grad * x).sum().view(1).detach() * weight.factor * x.factor
        return grad * weight, None


def own_gradient(block, x):
    y = block.conv(x)
    block.scale.factor, y.factor = 2, 3
    return OwnGradient.apply(y, block.scale).tanh()


def checkpointed(block, x):
    return checkpoint(lambda value: block.conv(value.sin()).tanh(), x, use_reentrant=False)


def functional_gradient(block, x):
    return block.conv(x) + torch.func.grad(lambda value: block.conv(value).sin().sum())(x)


def penalty(block, x):
    y = block.conv(x).tanh()
    [gradient] = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y + block.conv(gradient).square()


def own_hooks(block, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach() / 2, lambda t: t * 2):
        return F.gelu(block.conv(x))


HABITS = [plain, views, in_place, state_through_data, input_through_data, own_gradient]
HABITS += [checkpointed, functional_gradient, penalty, own_hooks]


def gradients(*args):
    """Each thread numbers its own nodes, so with two the order of a sum would vary."""
    first = torch.autograd._get_sequence_nr()
    with torch.autograd.set_multithreading_enabled(False):
        return {"gradients": _gradients(*args), "nodes": torch.autograd._get_sequence_nr() - first}


def _gradients(seed, device, before_module=None):
    random.seed(seed)
    torch.manual_seed(seed)
    blocks = map(Block, random.choices(HABITS, k=6))
    model = nn.Sequential(nn.Conv2d(3, WIDTH, 1), *blocks).to(device)
    for module in model.modules() if before_module else ():
        module.register_forward_pre_hook(lambda module, args: before_module(args[0]))
    x = torch.randn(2, 3, 16, 16).to(device)
    loss = model(x).square().mean() + model(x + 1).mean()
    loss.backward(retain_graph=True)
    loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def offload_all(offloader):
    def before_module(x):
        offloader.track_graph(x)
        offloader.offload_saved(1e18, may_hook=True)

    return before_module


@pytest.mark.gpu
@pytest.mark.simulated  # whose kernels repeat
@pytest.mark.parametrize("seed", range(30))
def test_any_mix_of_habits_gets_plain_autograds_bits_with_all_offloaded(seed):
    offloader = ActivationOffloader(lambda: offloader.offload_saved(1e18, may_hook=True))
    assert identical(gradients(seed, "cuda", offload_all(offloader)), gradients(seed, "cuda"))
    assert offloader.copied > 0


@pytest.mark.parametrize("seed", range(10))
def test_only_tensors_that_nothing_else_holds_get_hooks(seed):
    """This needs no GPU, so it runs on every supported torch."""
    hooked = []

    def pack(tensor):
        hooked.append(tensor.shape)
        return tensor.detach()

    def before_module(x):
        if not torch._C._are_functorch_transforms_active():
            hook_unshared([x], lambda tensor: True, pack, torch.Tensor.detach)

    assert identical(gradients(seed, "cpu", before_module), gradients(seed, "cpu"))
    assert hooked


@pytest.mark.gpu
def test_nearly_all_that_a_resnet_saves_can_be_offloaded():
    model = pytest.importorskip("torchvision.models").resnet18().cuda()
    x = torch.randn(2, 3, 128, 128).cuda()
    before = torch.cuda.memory_allocated()
    output = model(x)
    saved = torch.cuda.memory_allocated() - before
    offloader = ActivationOffloader(lambda: None)
    offload_all(offloader)(output)
    assert offloader.offloaded > 0.94 * saved


@pytest.mark.gpu
@pytest.mark.parametrize("is_before_offloading", [True, False])
def test_autograd_still_notices_a_write_to_a_saved_tensor(is_before_offloading):
    offloader = ActivationOffloader(lambda: None)
    y = torch.ones(offloading_module._SMALLEST, device="cuda", requires_grad=True).exp()
    loss = y.sum()
    if not is_before_offloading:
        offload_all(offloader)(loss)
        assert offloader.saved > 0
    y.detach().add_(1)
    offload_all(offloader)(loss)
    assert "modified by an inplace operation" in error_of(loss.backward)


@pytest.mark.gpu
def test_a_dropped_graph_is_not_kept_alive():
    offloader = ActivationOffloader(lambda: None)
    loss = torch.ones(9999, device="cuda", requires_grad=True).exp().sin().sum()
    offload_all(offloader)(loss)
    assert offloader.offloaded > 0
    del loss
    assert offloader.offloaded == 0


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its slots do not show their hooks")
def test_the_inputs_of_a_checkpoint_get_hooks():
    hooked = []

    def pack(tensor):
        hooked.append(tensor.shape)
        return tensor.detach()

    x = torch.ones(3, requires_grad=True)
    loss = checkpoint(torch.sin, x + 1, use_reentrant=False).sum()
    hook_unshared([loss], lambda tensor: True, pack, torch.Tensor.detach)
    loss.backward()
    assert hooked == [x.shape]
    assert identical(x.grad, (x + 1).cos())
