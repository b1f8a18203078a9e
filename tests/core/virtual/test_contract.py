"""Threads give each rank what a process would have, or refuse. They never guess."""

import io
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import error_of
from torch import nn

from d2_syncbn import VirtualRanks

WAY_OUT = "VIRTUAL_RANKS_AS processes"


class Keeper(nn.Linear):
    """After `drifted`, its ranks differ in the attributes whose names start with "own"."""

    def __init__(self):
        super().__init__(1, 1)
        self.options = types.SimpleNamespace(limits=[[1]])
        self.register_buffer("teacher", torch.zeros(2))
        self.register_buffer("own_sum", torch.zeros(2))
        self.own_count, self.own_list = 300, []

    def drift(self):
        self.own_sum[0] += dist.get_rank()
        self.own_count += dist.get_rank()
        self.own_list.append(dist.get_rank())

    def get_extra_state(self):
        return {"count": self.own_count}

    def set_extra_state(self, state):
        self.own_count = state["count"]


def drifted():
    ranks = VirtualRanks(Keeper(), 2)
    ranks.each(Keeper.drift)
    return ranks, ranks.model


def test_a_write_to_equal_state_reaches_every_rank():
    ranks, model = drifted()
    model.options.limits[0][0] = 5
    model.teacher.data[1] = 7
    model.new = [1]
    seen = ranks.each(lambda m: (m.options.limits, m.teacher.tolist(), m.new, m.own_list))
    assert seen == [([[5]], [0, 7], [1], [rank]) for rank in range(2)]


WRITES = {
    "own_sum": lambda model: model.own_sum.data.add_(1),
    "own_count": lambda model: setattr(model, "own_count", model.own_count + 1),
    "own_list": lambda model: model.own_list.append(9),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_state_that_differs_is_refused_and_each_does_it(name):
    ranks, model = drifted()
    WRITES[name](model)
    error = error_of(ranks.each, lambda model: None)
    assert f"differ in {name}," in error and "VirtualRanks.each" in error and WAY_OUT in error
    ranks, model = drifted()
    ranks.each(WRITES[name])
    expected = {"own_sum": [1, 2], "own_count": [301, 302], "own_list": [0, 1]}[name]
    assert [np.ravel(x)[0] for x in ranks.each(lambda m: getattr(m, name))] == expected


def test_a_saved_state_dict_loads_and_reaches_every_rank():
    ranks, model = drifted()
    torch.save(model.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model.load_state_dict({**state, "own_sum": torch.ones(2), "_extra_state": {"count": 7}})
    seen = ranks.each(lambda m: (m.own_sum.tolist(), m.own_count, m.own_list))
    assert seen == [([1, 1], 7, [rank]) for rank in range(2)]


@pytest.mark.parametrize("through_data", [False, True])
def test_a_write_to_a_trainable_parameter_is_refused_at_any_step(through_data):
    def loss_fn(model, step):
        if step == 5:
            with torch.no_grad():
                (model.weight.data if through_data else model.weight).neg_()
        return model(torch.ones(1)).sum()

    ranks = VirtualRanks(nn.Linear(1, 1), 2)
    errors = [error_of(ranks.backward, loss_fn, [step, 0]) for step in range(6)]
    assert errors[:5] == ["no error"] * 5 and "writes to weight" in errors[5]
    assert "writes to weight" in error_of(ranks.each, lambda m: loss_fn(m, 5 * dist.get_rank()))


def _hooked(model):
    model.weight.register_hook(lambda gradient: gradient)


def _hooked_after_accumulation(model):
    model.weight.register_post_accumulate_grad_hook(lambda parameter: None)


@pytest.mark.parametrize(
    "habit, cause",
    [
        (_hooked, "hooks on the parameters weight"),
        (_hooked_after_accumulation, "hooks on the parameters weight"),
        (lambda model: model.weight.sum().backward(), "backward inside its forward"),
        (lambda model: torch.optim.SGD(model.parameters(), 0.1).step(), "An optimizer steps"),
    ],
)
def test_what_a_forward_must_not_do(habit, cause):
    def loss_fn(model, batch):
        habit(model)
        return model.bias.sum()

    error = error_of(VirtualRanks(nn.Linear(1, 1), 2).backward, loss_fn, range(2))
    assert cause in error and WAY_OUT in error


@pytest.mark.parametrize("hidden", [torch.ones(1, requires_grad=True), [nn.Linear(1, 1)]])
def test_a_trainable_tensor_that_is_no_parameter_is_refused(hidden):
    model = nn.Linear(1, 1)
    model.hidden = hidden
    assert "not among its parameters" in error_of(VirtualRanks, model, 2)


def test_a_trained_tensor_outside_the_model_is_refused():
    ranks, inputs = VirtualRanks(nn.Linear(1, 1), 2), [torch.ones(1), torch.ones(1)]
    for outside in (nn.Parameter(torch.ones(1)), torch.ones(1, requires_grad=True)):
        error = error_of(ranks.backward, lambda m, x, t=outside: (m(x) / t).sum(), inputs)
        assert "not a parameter of the model" in error
    ranks.backward(lambda model, x: model(x.requires_grad_()).sum(), inputs)
    assert torch.equal(inputs[1].grad, ranks.model.weight[0].detach())


def test_large_data_is_in_memory_once_and_only_read():
    model = nn.Linear(1, 1)
    model.table, model.array = {n: [n] for n in range(20_000)}, np.zeros(20_000)
    ranks = VirtualRanks(model, 3)
    model.table[7], model.array[7] = "new", 1
    seen = ranks.each(lambda m: (id(m.table), id(m.array), m.table[7], m.array[7]))
    assert seen == [(id(model.table), id(model.array), "new", 1)] * 3
    assert "writes to a dict" in error_of(ranks.each, lambda m: m.table[8].append(0))
    assert "writes to an array" in error_of(ranks.each, lambda m: m.array.fill(2))
    assert model.array.flags.writeable and model.array.sum() == 1
