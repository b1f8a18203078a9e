"""Ranks on simulated cards of a chosen size, and the models that they train."""

import os
import tempfile
from typing import NamedTuple

import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn

from d2_syncbn.core.exact.install import use_exact_backend
from d2_syncbn.core.memory.sharing import current_shared_gpu

RANKS = 4
LARGE = 80 << 30


class Counts(NamedTuple):
    turns: int
    emptied: int
    offloaded: int  # bytes that the offloading has copied to the host


def counts():
    from simulated_device import counters

    card = current_shared_gpu()
    return (
        Counts(card.turns, counters()["emptied"], card.offloader.copied)
        if card
        else Counts(0, 0, 0)
    )


def _on_card(rank, size, cards, function, args):
    os.environ.update(SIMULATED_CUDA_GIB=str(size / 2**30), SIMULATED_CUDA_CARDS=cards)
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    use_exact_backend()
    return function(rank, *args)


def on_card(size, function, *args, ranks=RANKS, **options):
    """Each rank's result on one card of ``size`` bytes, and the most that they took together."""
    from simulated_device import peaks

    with tempfile.NamedTemporaryFile() as cards:
        results = run_ranks(ranks, _on_card, size, cards.name, function, args, **options)
        return results, peaks(cards.name)[0]


def network(kind="local"):
    torch.manual_seed(0)
    norm = nn.SyncBatchNorm if kind == "synced" else nn.BatchNorm2d
    layers = [nn.Conv2d(3, 8, 3, padding=1)]
    for _ in range(16):
        layers += [norm(8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3, padding=1)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1)).cuda()
    return model.to(memory_format=torch.channels_last) if kind == "synced" else model


def images(kind="local", side=48):
    batch = torch.randn(4, 3, side, side).cuda()
    return batch.contiguous(memory_format=torch.channels_last) if kind == "synced" else batch


def train(rank, kind, steps=3, sides=None, prepare=None):
    """The weights, and what each step has cost."""
    model = network(kind)
    wrapped = nn.parallel.DistributedDataParallel(prepare(model) if prepare else model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    torch.manual_seed(rank)
    costs = []
    for side in sides or [48] * steps:
        before = counts()
        output = wrapped(images(kind, side))
        count = (output > 0).sum() + 1.0
        if kind == "normalised":
            dist.all_reduce(count)
        optimizer.zero_grad()
        (output.square().sum() / count).backward()
        optimizer.step()
        costs.append(Counts(*(now - old for now, old in zip(counts(), before))))
    return {name: value.cpu() for name, value in model.state_dict().items()}, costs
