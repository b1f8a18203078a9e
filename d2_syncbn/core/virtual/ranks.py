"""Gradient accumulation that keeps the statistics of synced BN layers exact."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..batch_norm.kinds import is_sharded, is_synced, unwrap
from ..batch_norm.layer import SyncBatchNorm
from ..comm.collectives import (
    all_gather_objects,
    failing_together,
    first_disagreement,
    process_count,
)
from ..comm.context import VirtualRank, current
from ..errors import InputError, some
from .gradients import GradientSum
from .scheduler import SEND_GRADIENTS, Scheduler, Seed
from .state import Replicas

T = TypeVar("T")


class VirtualRanks:
    """Computes the gradients of ``count`` data-parallel ranks in fewer processes, or in one.

    It takes the place of ``DistributedDataParallel``, and every process must build it and call
    `backward`. Each virtual rank has its own batch, random numbers, buffers and attributes, and
    `SyncBatchNorm` layers pool over all of them. The result has the same bits for any number of
    processes, given the same kind of device, software and CPU thread count.

    Ranks take turns, and hand over at each synced layer, so a process holds the activations of all
    its ranks at once. A model without synced layers runs them one after another.

    Args:
        model: not wrapped, and on its device. It gets process 0's parameters and buffers.
        count: the number of ranks that the computation is defined on.

    Attributes:
        hosted: the ``range`` of virtual ranks that this process runs.
    """

    def __init__(self, model: nn.Module, count: int) -> None:
        shapes = [tensor.shape for tensor in (*model.parameters(), *model.buffers())]
        counts, layouts, seeds = zip(*all_gather_objects((count, shapes, torch.initial_seed())))
        if (other := first_disagreement(counts) or first_disagreement(layouts)) is not None:
            raise InputError(
                f"Processes 0 and {other} passed different counts or models to VirtualRanks. Pass "
                "the same on every process."
            )
        self._scheduler = Scheduler(count)
        self.model, self.count, self.hosted = model, count, self._scheduler.hosted
        with failing_together():
            _check_model(model)
        for tensor in (*model.parameters(), *model.buffers()) if process_count() > 1 else ():
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0)
            tensor.detach().copy_(dense)
        with failing_together():
            self._replicas = Replicas(model, len(self.hosted))
        self._seed, self._calls = seeds[0], 0

    def backward(
        self,
        loss_fn: Callable[[Any, Any], Any],
        batches: Sequence[Any],
        *,
        seed: Seed | None = None,
    ) -> list[Any]:
        """Add the mean gradient over all ``count`` ranks to the parameters' ``grad``.

        A parameter that no rank used keeps its ``grad``. Afterwards the model has the buffers of
        this process's first rank. An error in one rank is raised here, and ends all the others.

        Args:
            loss_fn: called as ``loss_fn(replica, batch)`` in each rank's thread, under the caller's
                autocast. It returns a scalar loss, or a dict of them to be added.
            batches: one for each rank in `hosted`.
            seed: values such as ``(seed, iteration)`` that decide each rank's random numbers. The
                default is process 0's ``torch.initial_seed()`` and the number of earlier calls.

        Returns:
            The hosted ranks' losses, detached.
        """
        batches, casts = list(batches), _autocasts()
        parameters = [p for p in self.model.parameters() if p.requires_grad]
        gradients = GradientSum(parameters, self._scheduler.layout)

        def work(rank: VirtualRank, replica: nn.Module) -> Any:
            if len(batches) != len(self.hosted):
                raise InputError(
                    f"Got {len(batches)} batches, and this process hosts {len(self.hosted)} of the "
                    f"{self.count} virtual ranks. Pass one for each rank in `hosted`."
                )
            with ExitStack() as stack:
                for device, dtype in casts.items():
                    stack.enter_context(torch.autocast(device, dtype))
                loss = loss_fn(replica, batches[rank.number - self.hosted.start])
            rank.direction = "backward"
            is_dict = isinstance(loss, Mapping)
            (sum(loss.values()) if is_dict else loss).backward()
            gradients.add_unused(rank.number)
            return {k: v.detach() for k, v in loss.items()} if is_dict else loss.detach()

        with _diverted_gradients(parameters, gradients):
            losses = self._run(work, seed, gradients)
        gradients.finish(lambda number, mean: _accumulate(parameters[number], mean))
        return losses

    def _run(
        self,
        work: Callable[[VirtualRank, nn.Module], T],
        seed: Seed | None,
        gradients: GradientSum | None = None,
    ) -> list[T]:
        def on_replica(rank: VirtualRank) -> T:
            rank.name_of = self._replicas.name_of
            return work(rank, self._replicas.models[rank.number - self.hosted.start])

        if seed is None:
            seed, self._calls = (self._seed, self._calls), self._calls + 1
        self._replicas.copy_changes()
        try:
            return self._scheduler.run(on_replica, seed, gradients)
        finally:
            self._replicas.note_state()


def run_on_replicas(ranks: VirtualRanks, function: Callable[[nn.Module], T], seed: Seed) -> list[T]:
    """Call ``function(replica)`` as each hosted rank. Every process must call this."""
    return ranks._run(lambda _, replica: function(replica), seed)


def _autocasts() -> dict[str, torch.dtype]:
    enabled = (device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
    return {device: torch.get_autocast_dtype(device) for device in enabled}


def _accumulate(parameter: nn.Parameter, gradient: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = gradient
    else:
        parameter.grad.add_(gradient)


@contextmanager
def _diverted_gradients(parameters: list[nn.Parameter], target: GradientSum) -> Iterator[None]:
    """Move each gradient to ``target`` as it arrives, since the ranks share their parameters."""

    def divert(number: int, parameter: nn.Parameter) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert current.rank is not None
        if gradient is not None and target.add(current.rank.number, number, gradient):
            current.rank.meet(SEND_GRADIENTS)

    with ExitStack() as stack:
        for number, parameter in enumerate(parameters):
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
            hook = parameter.register_post_accumulate_grad_hook(partial(divert, number))
            stack.callback(hook.remove)
        yield


def _check_model(model: nn.Module) -> None:
    if unwrap(model) is not model or is_sharded(model):
        raise InputError("VirtualRanks takes the place of DDP and FSDP. Pass the plain model.")
    synced = {name: layer for name, layer in model.named_modules() if is_synced(layer)}
    if foreign := [name for name, layer in synced.items() if not isinstance(layer, SyncBatchNorm)]:
        raise InputError(
            f"{some(foreign, 3)} would pool over processes, not over virtual ranks. Convert the "
            "model with convert_sync_batchnorm, or set MODEL.SYNC_BN.ENABLED."
        )
    ours = {name: layer for name, layer in synced.items() if isinstance(layer, SyncBatchNorm)}
    if tied := [name for name, layer in ours.items() if layer._group.ranks or layer._monitor]:
        raise InputError(
            f"{some(tied, 3)} are tied to processes, by a process group or by "
            "debug_sync_batchnorm. Build the layers without either, or use MODEL.SYNC_BN.GROUP."
        )
