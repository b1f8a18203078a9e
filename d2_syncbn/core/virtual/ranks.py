"""Computing what many data-parallel ranks would, in fewer processes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from ..comm.collectives import (
    all_gather_objects,
    failing_together,
    first_disagreement,
    get_world_size,
)
from ..comm.context import current
from ..errors import InputError
from .contract import ParameterWatch, check_leaves, check_model, check_parameter_hooks, refuse
from .gradients import GradientSum
from .scheduler import Run, Scheduler, Seed

T = TypeVar("T")


class VirtualRanks:
    """Computes the gradients of ``count`` data-parallel ranks in fewer processes, or in one.

    It takes the place of ``DistributedDataParallel``, and every process must build it and call its
    methods. The result has the same bits for any number of processes, given the same kind of
    device, software and CPU thread count, and code that keeps to this contract:

    - Each rank has its own batch, its own state of the global random generators, and its own copy
      of the model's buffers, frozen parameters, attributes and hooks' variables.
    - Inside a rank, ``torch.distributed`` is a world of ``count`` ranks. All of them must call the
      same collectives and synced layers in the same order.
    - The ranks share the trainable parameters, which must be in the model, and all that is outside
      the model, such as global variables. A forward must not change those.
    - Code outside `backward` and `each` runs once in a process. It reads the first hosted rank's
      state. Its write to state that is equal on the ranks reaches all of them, and so does
      ``load_state_dict``. A write to state that differs is refused.

    Ranks take turns, and hand over at each collective, so a process holds the activations of all
    its ranks at once. A model without collectives runs them one after another.

    Args:
        model: not wrapped, and on its device. It gets process 0's parameters and buffers.
        count: the number of ranks that the computation is defined on.

    Attributes:
        hosted: the ``range`` of virtual ranks that this process runs.
    """

    backwards_so_far: ClassVar[int] = 0  # shows a loader whether virtual ranks train on it

    def __init__(self, model: nn.Module, count: int) -> None:
        tensors = [*model.parameters(), *model.buffers()]
        layout = (count, [tensor.shape for tensor in tensors])
        layouts, seeds = zip(*all_gather_objects((layout, torch.initial_seed())))
        other = first_disagreement(layouts)
        if other is not None:
            raise InputError(
                f"Processes 0 and {other} passed different counts or models to VirtualRanks. Pass "
                "the same on every process."
            )
        with failing_together():
            check_model(model)
        if get_world_size() > 1:
            _copy_from_process_0(tensors)
        with failing_together():
            self._scheduler = Scheduler(count, model)
        self.model = model
        self.count = count
        self.hosted = self._scheduler.hosted
        self._seed = seeds[0]
        self._calls = 0
        self._buckets: object = None  # what the last backward's buckets were made for

    def each(self, function: Callable[[Any], T], *, seed: Seed | None = None) -> list[T]:
        """Call ``function(model)`` as each hosted rank, and return the results.

        Use it to build each rank's loader, to run a pass without gradients, or to change the
        ranks' own state. The trainable parameters are shared, so change those outside it.
        ``seed`` is as in `backward`.
        """

        def refuse_backward(number: int, parameter: nn.Parameter) -> None:
            refuse(
                "A backward inside VirtualRanks.each would not average its gradients. Return the "
                "loss to VirtualRanks.backward."
            )

        def work(run: Run) -> T:
            with _autocast(run):
                return function(self.model)

        parameters = [p for p in self.model.parameters() if p.requires_grad]
        with _on_gradients(parameters, refuse_backward):
            return self._run(work, parameters, seed)

    def backward(
        self,
        loss_fn: Callable[[Any, Any], Any],
        batches: Sequence[Any],
        *,
        seed: Seed | None = None,
    ) -> list[Any]:
        """Add the mean gradient over all ``count`` ranks to the parameters' ``grad``.

        A parameter that no rank used keeps its ``grad``. An error in one rank is raised here, and
        ends all the others.

        Args:
            loss_fn: called as ``loss_fn(model, batch)`` as each rank, under the caller's autocast.
                It returns a scalar loss or a dict of them to be added, or a pair of that and
                anything else, such as an accuracy.
            batches: one for each rank in `hosted`.
            seed: values such as ``(seed, iteration)`` that decide each rank's random numbers. The
                default is process 0's ``torch.initial_seed()`` and the number of earlier calls.

        Returns:
            What ``loss_fn`` returned for each hosted rank, detached.
        """
        batches = list(batches)
        scheduler = self._scheduler
        parameters = [p for p in self.model.parameters() if p.requires_grad]
        buckets = [id(parameter) for parameter in parameters]
        if buckets != self._buckets:
            self._buckets = buckets
            scheduler.link.forget()
        gradients = GradientSum(parameters, scheduler.layout)
        used_by: dict[int, tuple[Tensor, int | None]] = {id(p): (p, None) for p in parameters}
        running: list[Run] = []
        in_backward: set[int] = set()  # the slots whose loss_fn has returned

        def divert(number: int, parameter: nn.Parameter) -> None:
            gradient = parameter.grad
            parameter.grad = None  # the ranks share their parameters
            run = running[0]
            if run.slot not in in_backward:
                refuse(
                    "A virtual rank calls backward inside its forward, and would not get DDP's "
                    "gradients. Return the loss, or use torch.autograd.grad."
                )
            if gradient is not None and gradients.add(self.hosted[run.slot], number, gradient):
                run.send_buckets()

        def work(run: Run) -> Any:
            running.append(run)
            if len(batches) != len(self.hosted):
                raise InputError(
                    f"Got {len(batches)} batches, and this process hosts {len(self.hosted)} of the "
                    f"{self.count} virtual ranks. Pass one for each rank in `hosted`."
                )
            with _autocast(run):
                result = loss_fn(self.model, batches[run.slot])
            loss = result[0] if isinstance(result, tuple) else result
            total: Any = sum(loss.values()) if isinstance(loss, Mapping) else loss
            check_parameter_hooks(self.model, parameters)
            check_leaves(total, used_by, run.slot)
            in_backward.add(run.slot)
            total.backward()
            gradients.add_unused(self.hosted[run.slot])
            return tree_map_only(Tensor, Tensor.detach, result)

        with _on_gradients(parameters, divert), register_optimizer_step_pre_hook(_refuse_step):
            results = self._run(work, parameters, seed, gradients)
        for parameter, mean in gradients.finish(any_unused=scheduler.link.any_unused):
            parameter.grad = mean if parameter.grad is None else parameter.grad.add_(mean)
        VirtualRanks.backwards_so_far += 1
        return results

    def _next_seed(self, seed: Seed | None) -> Seed:
        if seed is None:
            seed = self._seed, self._calls
            self._calls += 1
        return seed

    def _run(
        self,
        work: Callable[[Run], T],
        parameters: list[nn.Parameter],
        seed: Seed | None,
        gradients: GradientSum | None = None,
    ) -> list[T]:
        """Run ``work`` as each hosted rank, and refuse ranks that write to shared parameters."""
        watch = ParameterWatch(self.model, parameters if len(self.hosted) > 1 else [])

        def watched(run: Run) -> T:
            result = work(run)
            if run.slot == len(self.hosted) - 1:  # the other hosted ranks have ended
                watch.check()
            return result

        try:
            return self._scheduler.run(watched, self._next_seed(seed), gradients)
        except torch.cuda.OutOfMemoryError as error:
            raise torch.cuda.OutOfMemoryError(
                f"{error}\nThis process hosts {len(self.hosted)} virtual ranks, and keeps the "
                "activations of all. SOLVER.RECOMPUTE and SOLVER.AMP.ENABLED each about halve "
                "them, and so does doubling the number of GPUs."
            ) from error
        except RuntimeError:
            watch.check_versions()
            raise


def _copy_from_process_0(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        dense = tensor.detach().contiguous()
        dist.broadcast(dense, 0)
        tensor.detach().copy_(dense)


def _refuse_step(*args: Any) -> None:
    if current.rank is not None:
        refuse(
            "An optimizer steps inside the forward of a virtual rank, before its gradients are "
            "averaged. Step after VirtualRanks.backward has returned."
        )


def _autocast(run: Run) -> ExitStack:
    stack = ExitStack()
    for device, dtype in run.settings.casts.items():
        stack.enter_context(torch.autocast(device, dtype))
    return stack


@contextmanager
def _on_gradients(
    parameters: list[nn.Parameter], hook: Callable[[int, nn.Parameter], None]
) -> Iterator[None]:
    """Inside this block the parameters have no ``grad``, and each new one goes to ``hook``."""
    kept = [parameter.grad for parameter in parameters]
    handles = []
    try:
        for number, parameter in enumerate(parameters):
            parameter.grad = None
            handles.append(parameter.register_post_accumulate_grad_hook(partial(hook, number)))
        yield
    finally:
        for parameter, gradient, handle in zip(parameters, kept, handles):
            parameter.grad = gradient
            handle.remove()
