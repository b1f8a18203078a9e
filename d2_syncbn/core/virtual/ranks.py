"""Computing what many data-parallel ranks would, in fewer processes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..batch_norm.kinds import group_of, is_sharded, is_synced, unwrap
from ..batch_norm.layer import SyncBatchNorm
from ..comm.collectives import (
    all_gather_objects,
    failing_together,
    first_disagreement,
    get_world_size,
)
from ..comm.context import USE_REAL_RANKS
from ..errors import InputError, some
from .gradients import GradientSum
from .scheduler import Run, Scheduler, Seed

T = TypeVar("T")

_CHECK_PERIOD = 128  # steps between two checks that the forward leaves the parameters alone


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
      state, and what it writes into the model reaches all hosted ranks.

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
        mine = (count, [tensor.shape for tensor in tensors]), torch.initial_seed()
        layouts, seeds = zip(*all_gather_objects(mine))
        if (other := first_disagreement(layouts)) is not None:
            raise InputError(
                f"Processes 0 and {other} passed different counts or models to VirtualRanks. Pass "
                "the same on every process."
            )
        with failing_together():
            _check_model(model)
        for tensor in tensors if get_world_size() > 1 else ():
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0)
            tensor.detach().copy_(dense)
        with failing_together():
            self._scheduler = Scheduler(count, model)
        self.model, self.count, self.hosted = model, count, self._scheduler.hosted
        self._seed, self._calls, self._backwards = seeds[0], 0, 0
        self._buckets: object = None  # what the last backward's buckets were made for

    def each(self, function: Callable[[Any], T], *, seed: Seed | None = None) -> list[T]:
        """Call ``function(model)`` as each hosted rank, and return the results.

        Use it to build each rank's loader, to run a pass without gradients, or to change the
        ranks' own state. The trainable parameters are shared, so change those outside it.
        ``seed`` is as in `backward`.
        """

        def refuse(number: int, parameter: nn.Parameter) -> None:
            raise InputError(
                "A backward inside VirtualRanks.each would not average its gradients. Return the "
                "loss to VirtualRanks.backward."
            )

        def work(run: Run) -> T:
            with _autocast(run):
                return function(self.model)

        parameters = [p for p in self.model.parameters() if p.requires_grad]
        with _on_gradients(parameters, refuse), self._watching_for_writes(parameters, is_due=True):
            return self._scheduler.run(work, self._next_seed(seed))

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
        batches, scheduler = list(batches), self._scheduler
        parameters = [p for p in self.model.parameters() if p.requires_grad]
        if (buckets := [id(parameter) for parameter in parameters]) != self._buckets:
            self._buckets = buckets
            scheduler.link.forget()
        gradients, running = GradientSum(parameters, scheduler.layout), list[Run]()
        used_by: dict[int, tuple[Tensor, int | None]] = {id(p): (p, None) for p in parameters}

        def divert(number: int, parameter: nn.Parameter) -> None:
            gradient, parameter.grad = parameter.grad, None  # the ranks share their parameters
            run = running[0]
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
            _check_leaves(total, used_by, run.slot)
            total.backward()
            gradients.add_unused(self.hosted[run.slot])
            return tree_map_only(Tensor, Tensor.detach, result)

        is_due = self._backwards < 2 or self._backwards % _CHECK_PERIOD == 0
        with _on_gradients(parameters, divert), self._watching_for_writes(parameters, is_due):
            results = scheduler.run(work, self._next_seed(seed), gradients)
        for parameter, mean in gradients.finish(any_unused=scheduler.link.any_unused):
            parameter.grad = mean if parameter.grad is None else parameter.grad.add_(mean)
        self._backwards += 1
        VirtualRanks.backwards_so_far += 1
        return results

    def _next_seed(self, seed: Seed | None) -> Seed:
        if seed is None:
            seed, self._calls = (self._seed, self._calls), self._calls + 1
        return seed

    @contextmanager
    def _watching_for_writes(self, parameters: list[nn.Parameter], is_due: bool) -> Iterator[None]:
        """Refuse ranks that write to shared parameters, and add advice to memory errors."""
        shared = parameters if len(self.hosted) > 1 else []
        versions, sums = [p._version for p in shared], _sums(shared) if is_due else []
        try:
            yield
        except torch.cuda.OutOfMemoryError as error:
            raise torch.cuda.OutOfMemoryError(
                f"{error}\nThis process hosts {len(self.hosted)} virtual ranks, and keeps the "
                "activations of all. SOLVER.RECOMPUTE and SOLVER.AMP.ENABLED each about halve "
                "them, and so does doubling the number of GPUs."
            ) from error
        except RuntimeError:  # as when autograd finds that a tensor which it saved has changed
            self._refuse_written([p for p, old in zip(shared, versions) if p._version != old])
            raise
        if is_due:
            with failing_together():
                self._refuse_written([p for p, a, b in zip(shared, sums, _sums(shared)) if a != b])

    def _refuse_written(self, written: list[nn.Parameter]) -> None:
        ids = {id(parameter) for parameter in written}
        if names := ids and [n for n, p in self.model.named_parameters() if id(p) in ids]:
            raise InputError(
                f"A virtual rank writes to {some(names, 3)}. The ranks share their trainable "
                "parameters, so that would happen once for each hosted rank. Set requires_grad to "
                f"False on them, or write to them between steps. {USE_REAL_RANKS}"
            )


def _sums(parameters: list[nn.Parameter]) -> list[str]:
    return [p.detach().sum(dtype=torch.float64).item().hex() for p in parameters if not p.is_meta]  # type: ignore[union-attr]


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
    kept, handles = [parameter.grad for parameter in parameters], []
    try:
        for number, parameter in enumerate(parameters):
            parameter.grad = None
            handles.append(parameter.register_post_accumulate_grad_hook(partial(hook, number)))
        yield
    finally:
        for parameter, gradient, handle in zip(parameters, kept, handles):
            parameter.grad = gradient
            handle.remove()


def _check_leaves(loss: Tensor, used_by: dict[int, tuple[Tensor, int | None]], slot: int) -> None:
    """Refuse a trained tensor outside the model, whose gradient would be the hosted ranks' sum.

    Args:
        used_by: each leaf so far, and the slot that used it. The model's parameters have none.
    """
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:
        for child, _ in (edges := node.next_functions):
            if child not in seen:
                seen.add(child)
                nodes.append(child)
        if not edges and (leaf := getattr(node, "variable", None)) is not None:
            user = used_by.setdefault(id(leaf), (leaf, slot))[1]
            if user is not None and (user != slot or isinstance(leaf, nn.Parameter)):
                raise InputError(
                    f"The loss uses a trainable tensor of the shape {list(leaf.shape)} that is not "
                    "a parameter of the model, so its gradient would not be averaged. Assign it to "
                    f"an attribute of the model as an nn.Parameter. {USE_REAL_RANKS}"
                )


def _check_model(model: nn.Module) -> None:
    if unwrap(model) is not model or is_sharded(model):
        raise InputError("VirtualRanks takes the place of DDP and FSDP. Pass the plain model.")

    def is_tied(layer: nn.Module) -> bool:
        if isinstance(layer, SyncBatchNorm):
            return bool(layer._group.ranks or layer._monitor)
        return is_synced(layer) and type(group_of(layer)) is dist.ProcessGroup

    if tied := [name for name, layer in model.named_modules() if is_tied(layer)]:
        raise InputError(
            f"{some(tied, 3)} use a process group or debug_sync_batchnorm, which work between "
            "processes, not virtual ranks. Build the layers without either, or use "
            f"MODEL.SYNC_BN.GROUP. {USE_REAL_RANKS}"
        )
