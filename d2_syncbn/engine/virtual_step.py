"""The step of SOLVER.VIRTUAL_RANKS, for threads and for processes. Both give the same bits."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ..core.batch_norm.debug import watching_layers
from ..core.batch_norm.kinds import unwrap
from ..core.comm.context import USE_PROCESSES, current
from ..core.errors import InputError
from ..core.sampling.seeds import derive_seed, seed_rng
from ..core.state.definition import own_state
from ..core.virtual.ranks import VirtualRanks
from ..core.virtual.scheduler import build_on_ranks
from ..data.hosted import RankLoaders, starting_loader
from .saving.rank_state import changes, digests
from .step import Step, StepReport, timed_next
from .threads_or_processes import each_process, like_a_thread

T = TypeVar("T")


class VirtualStep(Step):
    """Each virtual rank gets the batch and the seeds that the real rank of its number would."""

    _seed: tuple[int | str, ...] = ()
    # The cache would add a weight's gradients in half precision, and threads cannot have one.
    _caches_casts = False

    def reseed(self, *parts: int | str) -> None:
        """Hooks may run once for many ranks, so in every process they get the seed of rank 0."""
        self._seed = parts
        seed_rng(derive_seed(*parts, 0), device=True)


class ProcessStep(VirtualStep):
    """This process is one virtual rank, under torch's own DDP or FSDP.

    Args:
        wrap: wraps the model again, since DDP knows only the parameters that trained at the start.
    """

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Any],
        optimizer: Optimizer,
        amp_dtype: str | None,
        *,
        seed: int,
        wrap: Callable[[nn.Module], nn.Module],
    ) -> None:
        self.loader_seed = seed
        with starting_loader(seed):
            super().__init__(model, data_loader, optimizer, amp_dtype)
        self._wrap = wrap
        self._averaged = self._trainable()

    def _trainable(self) -> set[int]:
        return {id(parameter) for parameter in self.model.parameters() if parameter.requires_grad}

    def restart_batches(self) -> Iterator[Any]:
        with starting_loader(self.loader_seed):
            return super().restart_batches()

    def on_each_rank(self, function: Callable[[nn.Module], T]) -> list[T]:
        return each_process(unwrap(self.model), self._seed)(function)

    def supervise(self, run_step: Callable[[], None]) -> None:
        is_ddp = isinstance(self.model, nn.parallel.DistributedDataParallel)
        if is_ddp and not self._trainable() <= self._averaged:
            self.model = self._wrap(unwrap(self.model))
            self._averaged = self._trainable()
        with like_a_thread(self._seed):
            run_step()


class ThreadStep(VirtualStep):
    """This process hosts some of the virtual ranks, and `VirtualRanks` takes DDP's place."""

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Any],
        optimizer: Optimizer,
        amp_dtype: str | None,
        *,
        count: int,
    ) -> None:
        super().__init__(model, data_loader, optimizer, amp_dtype)
        self.rank_count = count
        self.ranks = VirtualRanks(self.model, count)
        self._may_update = False

    def on_each_rank(self, function: Callable[[nn.Module], T]) -> list[T]:
        return self.ranks.each(function, seed=self._seed)

    def supervise(self, run_step: Callable[[], None]) -> None:
        """Refuse a ``run_step`` that updates weights itself, as its gradients are not averaged."""

        def check(*args: Any) -> None:
            if not self._may_update:
                raise InputError(
                    "The trainer's run_step takes its steps without the virtual ranks' threads. "
                    f"Call super().run_step(), and do any other work in hooks. {USE_PROCESSES}"
                )

        before = VirtualRanks.backwards_so_far
        with register_optimizer_step_pre_hook(check), watching_layers(check):
            run_step()
        if VirtualRanks.backwards_so_far == before:
            check()

    def update_weights(self) -> None:
        self._may_update = True
        try:
            super().update_weights()
        finally:
            self._may_update = False

    def forward_and_backward(self) -> dict[int, StepReport]:
        loader = self._data_loader_iter
        seconds = 0.0
        shares: list[Any] = [None] * len(self.ranks.hosted)
        if not isinstance(loader, RankLoaders):
            batch, seconds = timed_next(loader)
            if not hasattr(batch, "shares"):
                raise InputError(
                    "The trainer's loader was replaced by one that shares its batches between "
                    f"processes. Return it from build_train_loader instead. {USE_PROCESSES}"
                )
            shares = batch.shares()

        def loss_fn(model: nn.Module, share: Any) -> Any:
            own_seconds = seconds
            if share is None:  # each rank has a loader of its own
                share, own_seconds = timed_next(loader)
            losses = self.forward(share)
            return self.scaled_total(losses), (losses, own_seconds)

        self.optimizer.zero_grad()
        results = self.ranks.backward(loss_fn, shares, seed=self._seed)
        return {rank: StepReport(*extra) for rank, (_, extra) in zip(self.ranks.hosted, results)}


def build_for_threads(
    count: int, seed: int, build: Callable[[], nn.Module]
) -> tuple[nn.Module, list[dict[str, Any]]]:
    """The model, and the attributes in which each hosted rank's differs from it.

    The model is built inside the virtual world. If it asks for its rank there, each hosted rank
    builds one, and all but the first are then dropped.
    """
    first: list[nn.Module] = []

    def build_own() -> dict[str, Any]:
        seed_rng(seed, device=True)
        model = build()
        if not first:
            first.append(model)
        return own_state(model).others

    def serves_all_ranks(state: dict[str, Any]) -> bool:
        return not getattr(current.rank, "was_asked", False)

    states = build_on_ranks(count, build_own, serves_all_ranks)
    before = digests(states[0])
    return first[0], [changes(state, before, set()) for state in states]
