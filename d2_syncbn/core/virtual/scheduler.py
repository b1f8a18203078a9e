"""Taking turns between a process's virtual ranks.

In a round, each hosted rank runs until it asks for a collective or ends, and then hands over to the
next. The last one does the collective with the other processes. The first runs in the caller's
thread, so a process that hosts one rank never hands over.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch.distributed as dist
from torch import nn

from ..comm.collectives import get_rank, get_world_size
from ..comm.context import LayerNames, Request, VirtualRank, current, hosted_ranks
from ..errors import InputError, PeerError
from ..sampling.seeds import derive_seed, on_device_of, preserved_rng
from .gradients import GradientSum
from .link import Link
from .state import RankStates
from .threads import Generators, ThreadSettings, Worker
from .world import StandIn

T = TypeVar("T")
Seed = tuple[int | str, ...]

_SECONDS_TO_UNWIND = 5.0
_CUDNN_PLANS = 10_000  # torch's limit for one thread, which is about 2 GiB of host memory


class _Cancelled(BaseException):
    """Unwinds a virtual rank after another has failed. ``except Exception`` does not catch it."""


class Scheduler:
    """Every process must build it, and call `run` at the same points.

    Args:
        model: each rank has its own state of it.
        alone: host all ranks in this process, and leave the other processes out of it.
    """

    def __init__(self, count: int, model: nn.Module | None = None, *, alone: bool = False) -> None:
        if current.rank is not None:
            raise InputError("Virtual ranks cannot be started from inside a virtual rank.")
        self.count = count
        self.layout = hosted_ranks(count, 1 if alone else get_world_size())
        hosted = self.layout[0 if alone else get_rank()]
        self.hosted = hosted
        if len(hosted) > 1:  # torch reads this at the first convolution
            limit = max(_CUDNN_PLANS // len(hosted), 1000)
            os.environ.setdefault("TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT", str(limit))
        self._model = model
        self.link = Link(self.layout, hosted)
        self.name_of = LayerNames(model)
        self.states = RankStates(model if len(hosted) > 1 else None, len(hosted))
        self.workers = {slot: Worker(number) for slot, number in enumerate(hosted) if slot}
        self.generators = [Generators() for _ in hosted]

    def run(
        self, work: Callable[["Run"], T], seed: Seed = (), gradients: GradientSum | None = None
    ) -> list[T]:
        """What ``work`` returns for each hosted rank. The caller's generators do not change."""
        if current.rank is not None:
            raise InputError("Virtual ranks cannot be started from inside a virtual rank.")
        with on_device_of(self._model), preserved_rng(device=True):
            return self._run(Run(self, work, seed), gradients)

    def _run(self, run: "Run", gradients: GradientSum | None) -> list[Any]:
        own_bits = np.random.get_bit_generator()
        self.link.begin(gradients)
        with run.world.registered():
            try:
                results = run.lead()
            except BaseException as error:
                if not self.link.has_failed and not isinstance(error, SystemExit | dist.DistError):
                    self._tell_others(run.failed_rank, error)
                self.link.forget()
                raise
            finally:
                np.random.set_bit_generator(own_bits)
        self.link.end()
        return results

    def _tell_others(self, number: int, error: BaseException) -> None:
        try:
            self.link.fail(number, error)
        except Exception as cause:
            # Any other error here is a lost connection, which must not hide the first error.
            if self.link.has_failed or isinstance(cause, PeerError):
                raise cause from None


class Run:
    """One call of ``work`` by each hosted rank. A rank's slot is its place among the hosted.

    Attributes:
        slot: that of the rank whose turn it is.
    """

    def __init__(self, scheduler: Scheduler, work: Callable[["Run"], Any], seed: Seed) -> None:
        self._scheduler = scheduler
        self._work = work
        self._seed = seed
        self.world = StandIn(scheduler.count)
        self.settings = ThreadSettings()
        self._ranks = [
            VirtualRank(number, scheduler.count, partial(self._meet, slot), scheduler.name_of)
            for slot, number in enumerate(scheduler.hosted)
        ]
        self._turns = [threading.Lock() for _ in self._ranks]  # each is released for a turn
        for turn in self._turns:
            turn.acquire()
        self._requests: list[Any] = [None] * len(self._ranks)  # None until a rank has started
        self._replies: list[Any] = []
        self._error: BaseException | None = None
        self._unfinished: set[int] = set()  # the slots whose threads are inside `work`
        self._is_over = False
        self.slot = 0
        self.failed_rank = scheduler.hosted[0]

    def lead(self) -> list[Any]:
        """Run the first rank, and return all results or raise the first error."""
        states = self._scheduler.states
        try:
            states.before_run()
            with states.read_only.guarded():
                self._live(0)
            if self._error is None:
                return self._replies
            self._unwind()
            raise states.read_only.explained(self._error)
        finally:
            self._is_over = True
            current.rank = None
            dist.group.WORLD = self.world.real
            # These three would form reference cycles, which keep tensors alive.
            self._ranks = []
            self._error = None
            del self._work
            states.switch_to(0)
            states.after_run()

    def _live(self, slot: int) -> None:
        """Run one rank's work from start to end, in that rank's thread."""
        rank = self._ranks[slot]
        try:
            self._unfinished.add(slot)
            with self.settings.applied():  # first, since it chooses the GPU that gets seeded
                self._scheduler.generators[slot].seed(derive_seed(*self._seed, rank.number))
                self.world.enter(rank)
                result = self._work(self)
            if slot == len(self._ranks) - 1:
                self._scheduler.states.read_only.check()
            self._unfinished.remove(slot)
            self._meet(slot, Request("end", "the end of its work", result))
        except BaseException as error:
            current.rank = None
            self._unfinished.discard(slot)
            if self._error is None and not self._is_over:
                self._error = error
                self.failed_rank = rank.number
                if hasattr(error, "add_note") and not isinstance(error, InputError):
                    error.add_note(f"This happened in virtual rank {rank.number}.")
            if slot:
                self._turns[0].release()

    def _meet(self, slot: int, request: Request) -> Any:
        """Hand over, and return the reply to ``request`` in the next round."""
        if self._error is not None or self._is_over:
            raise _Cancelled
        ranks = self._ranks
        self._requests[slot] = request
        try:
            self.world.leave()
            if slot == len(ranks) - 1:
                self._replies = self._scheduler.link.exchange(self._requests)
        except BaseException as error:  # the rank's own code must not catch it
            self._error = error
            self.failed_rank = ranks[slot].number
            raise _Cancelled from None
        if len(ranks) > 1:
            self._scheduler.generators[slot].save()
            self._hand_to((slot + 1) % len(ranks))
            if request.kind == "end" and slot:
                return None
            self._wait_for_turn(slot)
            self._scheduler.generators[slot].restore()
        self.world.enter(ranks[slot])
        return self._replies[slot]

    def _hand_to(self, slot: int) -> None:
        self._scheduler.states.switch_to(slot)
        self.slot = slot
        if self._requests[slot] is None and slot not in self._unfinished:
            self._scheduler.workers[slot].jobs.put(partial(self._live, slot))
        else:
            self._turns[slot].release()

    def _wait_for_turn(self, slot: int) -> None:
        try:
            self._turns[slot].acquire()
        except BaseException as error:  # from a signal handler, while another rank runs
            self._error = self._error or error
            self._await_unwinding()
        if self._error is not None:
            self._scheduler.states.switch_to(slot)
            raise _Cancelled

    def _await_unwinding(self) -> None:
        if not self._turns[0].acquire(timeout=_SECONDS_TO_UNWIND):
            self._unfinished.discard(self.slot)
            self._scheduler.workers[self.slot] = Worker(self._ranks[self.slot].number)

    def _unwind(self) -> None:
        """End the paused ranks one at a time, so that each runs its ``finally`` blocks."""
        for slot in sorted(self._unfinished):
            self._hand_to(slot)
            self._await_unwinding()

    def send_buckets(self) -> None:
        """Let the rank whose turn it is start the gradients' exchange, without handing over."""
        self.world.leave()
        self._scheduler.link.send_buckets()
        self.world.enter(self._ranks[self.slot])


def build_on_ranks(count: int, build: Callable[[], T], is_shared: Callable[[T], bool]) -> list[T]:
    """What ``build`` returns on each hosted rank. Every process must call this.

    Args:
        is_shared: says, in the first hosted rank, whether its result serves them all. Unless it
            made a collective, the others then build nothing, and the list has one item.
    """
    built: list[T] = []

    def work(run: Run) -> list[T]:
        if built:
            return []
        result = build()
        if run.slot == 0 and is_shared(result):
            built.append(result)
        return [result]

    return [result for results in Scheduler(count).run(work) for result in results]
