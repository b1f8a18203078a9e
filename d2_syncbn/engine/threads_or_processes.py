"""SOLVER.VIRTUAL_RANKS_AS: threads serve only code that is known to keep to their contract."""

import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..core.comm.collectives import all_gather_objects, get_rank
from ..core.errors import NeedsProcesses, some
from ..core.origin import module_of
from ..core.sampling.seeds import derive_seed, seeded_rng
from ..core.state.snapshot import Snapshot
from ..core.virtual.read_only import ReadOnlyData
from ..recipe import Recipe

_KNOWN = {"torch", "torchvision", "detectron2", "fvcore", "d2_syncbn"}
# The objects of these packages are only data.
_DATA = {"numpy", "omegaconf", "yacs", *sys.stdlib_module_names}
_HEAP_TYPE = 1 << 9  # the flag of a class that Python code has defined


def _is_known(code: Any, *, may_be_data: bool) -> bool:
    package = module_of(code).partition(".")[0]
    if package == "builtins":  # also what a class of a .py config says
        return isinstance(code, type) and not code.__flags__ & _HEAP_TYPE
    return package in _KNOWN or (may_be_data and package in _DATA)


def unknown_code(model: nn.Module) -> list[str]:
    """The classes and functions in the model, with its hooks, that are of other packages."""
    snapshot = Snapshot(model, with_hooks=True, is_read_only=ReadOnlyData().adopt)
    functions = list(snapshot.shared.values())
    functions += [kind.forward for kind in snapshot.kinds if issubclass(kind, nn.Module)]
    functions = [function for function in functions if type(function) is types.FunctionType]
    unknown: list[Any] = [kind for kind in snapshot.kinds if not _is_known(kind, may_be_data=True)]
    if not unknown:  # an unknown class is named, and not each of its methods too
        unknown = [function for function in functions if not _is_known(function, may_be_data=False)]
    names = {code.__qualname__ for code in unknown}
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            names.add(f"a hook on {name}")
    return sorted(names)


def ask_for_processes(
    recipe: Recipe, model: nn.Module | None = None, *, own_step: bool = False
) -> None:
    """Raise `NeedsProcesses` if threads are about to run what they should not.

    Every process must call this. Without a model it only looks at the config.
    """
    settings = recipe.settings
    if not settings.threads() or settings.virtual_ranks_as == "threads":
        return
    for reason in all_gather_objects(_reason_for_processes(recipe, model, own_step)):
        if reason:
            raise NeedsProcesses(settings.virtual_ranks, reason)


def _reason_for_processes(recipe: Recipe, model: nn.Module | None, own_step: bool) -> str | None:
    settings = recipe.settings
    if settings.virtual_ranks_as == "processes":
        return f"{recipe.key('virtual_ranks_as')} is processes"
    if settings.needs_wrapper():
        return f"the run uses {settings.needs_wrapper()}"
    if own_step:
        return "the trainer has a step or a loop of its own"
    unknown = [] if model is None else unknown_code(model)
    if unknown:
        return f"the model has code that we do not know ({some(unknown, 3)})"
    return None


@contextmanager
def like_a_thread(seed: tuple[int | str, ...]) -> Iterator[None]:
    """Give a process the random numbers and the rounding that a thread of its rank would have."""
    own_seed = derive_seed(*seed, get_rank())
    with seeded_rng(own_seed, device=True), torch.jit.optimized_execution(False):
        yield


def each_process(model: nn.Module, seed: tuple[int | str, ...]) -> Callable[..., list[Any]]:
    """What `VirtualRanks.each` is to threads."""

    def each(function: Callable[[nn.Module], Any]) -> list[Any]:
        with like_a_thread(seed):
            return [function(model)]

    return each
