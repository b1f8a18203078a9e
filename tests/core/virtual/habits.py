"""What real models do, each as a layer from (N, 4) to (N, 4). Nothing here knows of virtual ranks.

``between_steps`` is what a hook of the training loop does to the layer, and ``on_each_rank`` is
what it does to state that differs between ranks.
"""

import collections
import copy
import random
import warnings
from importlib.util import find_spec

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn

HABITS = {}


class Habit(nn.Module):
    def __init_subclass__(cls):
        HABITS[cls.__name__] = cls

    def between_steps(self, step):
        pass

    def on_each_rank(self, step):
        pass


def gathered(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.detach())
    return torch.cat(parts)


class MomentumContrast(Habit):
    """A momentum encoder with local BN, a queue of keys, and batches shuffled between ranks."""

    def __init__(self):
        super().__init__()
        self.query = nn.Sequential(nn.Linear(4, 5000), nn.BatchNorm1d(5000), nn.Linear(5000, 4))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", torch.randn(30, 4))
        self.register_buffer("pointer", torch.zeros((), dtype=torch.long))

    def follow(self, key, query):
        key.data = 0.5 * key.data + 0.5 * query.data

    def forward(self, x):
        with torch.no_grad():
            for key, query in zip(self.key.parameters(), self.query.parameters()):
                self.follow(key, query)
            everything = gathered(x)
            order = torch.randperm(len(everything))
            dist.broadcast(order, 0)
            keys = gathered(self.key(everything[order.view(-1, len(x))[dist.get_rank()]]))
            own = keys[order.argsort().view(-1, len(x))[dist.get_rank()]]
        query = self.query(x)
        y = query * own + (query @ self.queue.clone().T).logsumexp(1, keepdim=True)
        self.queue[(self.pointer + torch.arange(len(keys))) % 30] = keys
        self.pointer += len(keys)
        return y


class MomentumInPlace(MomentumContrast):
    def follow(self, key, query):
        key.data.mul_(0.5).add_(query.data, alpha=0.5)


class TeacherOfAHook(Habit):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 4))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        return self.student(x) * self.teacher(x)

    def between_steps(self, step):
        for teacher, student in zip(self.teacher.parameters(), self.student.parameters()):
            teacher.data.lerp_(student.data, 0.5)


class GatheredNegatives(Habit):
    def forward(self, x):
        logits = x @ torch.cat(differentiable.all_gather(x)).T
        targets = dist.get_rank() * len(x) + torch.arange(len(x))
        return x * nn.functional.cross_entropy(logits, targets)


class Normaliser(Habit):
    def forward(self, x):
        positives = (x > 0).sum().double()
        dist.all_reduce(positives)
        return 10 * x / (positives / dist.get_world_size()).clamp(min=1).item()


class SumInBackward(Habit):
    def forward(self, x):
        return x - differentiable.all_reduce(x.mean(0)) / dist.get_world_size()


class StoresThroughAClosure(Habit):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = nn.Linear(4, 4), Normaliser()
        self.inner.register_forward_hook(lambda _, args, output: setattr(self, "kept", output))

    def forward(self, x):
        return self.norm(self.inner(x)) + self.kept


class StoresIntoAClosedOverList(Habit):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = nn.Linear(4, 4), Normaliser()
        self.features = features = []
        self.inner.register_forward_hook(lambda _, args, output: features.append(output))

    def forward(self, x):
        return self.norm(self.inner(x)) + self.features.pop(0) / (1 + len(self.features))


class Tap:
    def record(self, module, args, output):
        self.output = output


class StoresIntoAHelper(Habit):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, tap = nn.Linear(4, 4), Normaliser(), Tap()
        self.inner.register_forward_hook(tap.record)
        self.read = lambda: tap.output

    def forward(self, x):
        return self.norm(self.inner(x)) + self.read()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.body = 0, nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, x):
        self.calls += 1
        return self.body(x) / self.calls + self.body[1].running_mean


class Scripted(Habit):
    def __init__(self):
        super().__init__()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TorchScript is deprecated
            self.scripted = torch.jit.script(Counting())
            self.traced = torch.jit.trace(nn.Linear(4, 4), torch.ones(2, 4))

    def forward(self, x):
        return self.traced(self.scripted(x))


class StoredRandomFunctions(Habit):
    """An odd number of normal values leaves a spare one in NumPy's generator."""

    def __init__(self):
        super().__init__()
        self.draws = [np.random.rand, np.random.randn, random.random, lambda: torch.rand(()).item()]
        self.norm = Normaliser()

    def forward(self, x):
        for _ in range(2):
            x = self.norm(x * (1 + sum(draw() for draw in self.draws) ** 2))
        return x


class ChangedInPlace(Habit):
    def __init__(self):
        super().__init__()
        self.weights, self.recent = np.ones(4), collections.deque([1.0], maxlen=2)
        self.generators = torch.Generator().manual_seed(0), np.random.default_rng(0)

    def forward(self, x):
        noise = torch.rand((), generator=self.generators[0]).item() + self.generators[1].random()
        self.recent.append(x.detach().mean().item())
        return x * torch.tensor(self.weights) + sum(self.recent) + noise

    def between_steps(self, step):
        self.weights[step] = 0.5
        self.generators[0].manual_seed(step)
        self.generators[1].random(step)

    def on_each_rank(self, step):
        self.recent.append(float(step))


class OneKeyOfADict(Habit):
    def __init__(self):
        super().__init__()
        self.state = {"own": 0.0, "scale": 1.0}

    def forward(self, x):
        self.state["own"] += x.detach().mean().item()
        return x * self.state["scale"] + self.state["own"]

    def between_steps(self, step):
        self.state["scale"] = 2.0 + step


class CountersThatAreReset(Habit):
    """On rank 0 they are 0 already."""

    def __init__(self):
        super().__init__()
        self.count, self.total = 0, 0.0
        self.register_buffer("histogram", torch.zeros(2))

    def forward(self, x):
        if rank := dist.get_rank():
            self.count, self.total = self.count + rank, self.total + rank
            self.histogram[1] += rank
        self.histogram[0] += 1
        return x / (1 + self.count + self.total + self.histogram.sum())

    def on_each_rank(self, step):
        self.count, self.total = 0, 0.0
        self.histogram.zero_()


class FrozenForAWhile(Habit):
    def __init__(self):
        super().__init__()
        self.late = nn.Linear(4, 4).requires_grad_(False)
        self.early, self.always = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        if not self.early.bias.requires_grad:
            self.early.bias.data.mul_(0.5)
        return self.always(self.early(self.late(x)))

    def between_steps(self, step):
        self.late.requires_grad_(True)
        self.early.requires_grad_(False)


class FrozenForAPartOfTheForward(Habit):
    """As a GAN's step freezes its discriminator while it computes the generator's loss."""

    def __init__(self):
        super().__init__()
        self.critic, self.norm = nn.Linear(4, 4), Normaliser()

    def forward(self, x):
        y = self.critic(x.detach())
        self.critic.requires_grad_(False)
        y = y * self.critic(self.norm(x))
        self.critic.requires_grad_(True)
        return y


class SpectralNorm(Habit):
    def __init__(self):
        super().__init__()
        self.old = nn.utils.spectral_norm(nn.Linear(4, 4))
        self.new = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))

    def forward(self, x):
        return self.new(nn.functional.dropout(self.old(x), 0.3))


if find_spec("detectron2"):
    from detectron2.layers import NaiveSyncBatchNorm
    from detectron2.utils import comm
    from fvcore.nn.distributed import differentiable_all_gather

    class Detectron2sOwn(Habit):
        def __init__(self):
            super().__init__()
            self.norm = NaiveSyncBatchNorm(4)

        def forward(self, x):
            comm.synchronize()
            count = sum(map(len, comm.all_gather("x" * (1 + comm.get_rank()))))
            mean = torch.cat(differentiable_all_gather(x)).mean(0)
            return self.norm(x[..., None, None]).flatten(1) * mean / count
