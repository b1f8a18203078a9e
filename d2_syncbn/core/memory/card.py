"""One rank's use of a GPU that it shares.

The rank learns what each kind of work needs by watching its allocator. While that fits for all
ranks at once, it does nothing. Otherwise it runs only with the turn, and hands over with no more
than leaves room for the next. Ranks that meet in mid-step would hand over too often, so each of
them parks activations to stay within its share, and they take turns only if that is not enough.

A turn is only advice: no result depends on it, and a rank that is idle loses it.
"""

import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch

from ..devices import gpu_uuid
from .host import gib
from .ledger import Ledger
from .parking import Parking

_MARGIN = 1.1  # on what has been seen, since the next images may be larger
# These are fractions of a rank's equal share of the card.
_HARMLESS = 1 / 8  # no rank needs care for that much
_FIRST_BUDGET = 3 / 4  # what ranks in lockstep use until they have seen all their layers
_BUDGET = 1 / 1.15  # what they use from then on
_WORTH_EMPTYING = 1 / 32
_BATCH = 1 / 32  # the least that is parked at a time, since each batch waits for the GPU

_SLICE_SECONDS = 0.5  # a rank that never has to wait hands over after that time
_PATIENCE_SECONDS = 2.0  # for the others to make room


@dataclass
class _Work:
    """What is known of one kind of work, such as training or evaluation. Sizes are in bytes."""

    need: float = 0  # the most that it has taken, with what was parked
    peak: float = 0  # the most that it has taken of the card
    leap: float = 0  # the most that it has grown between two looks
    known_need: float = 0  # the need when the learning last ended
    largest_input: int = 0  # in values
    is_known: bool = False
    is_learning: bool = False
    is_lockstep: bool = False  # whether it waits for other ranks while it holds activations

    def wanted(self) -> float:
        """What a rank may need while it runs."""
        if not self.is_lockstep:
            return _MARGIN * self.need
        return _MARGIN * self.peak + (self.leap if self.is_learning else 0)  # more may be to come


class Card:
    """Decides when the rank runs, and how much of the card it holds.

    Attributes:
        turns: how many the rank has taken.
        in_forward: whether a module is running, which the caller keeps up to date.
        has_room: whether the rank's work is known, and fits beside that of all others.
        threads: those that have run the model.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.parking = Parking(self.proceed)
        self.device: torch.device | None = None
        self.has_turn = False
        self.turns = 0
        self.caches_emptied = 0
        self.in_forward = False
        self.has_room = False
        self.threads = {threading.main_thread().native_id or 0}
        self._lock = self.parking.lock
        self._works: dict[object, _Work] = defaultdict(_Work)
        self._work = _Work()
        self._optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()
        self._first_module = 0  # the id of the module with which a pass of that work begins
        self._in_step = False  # from a forward with gradients to the optimizer's step
        self._allocations = 0
        self._allocated = 0
        self._most_allocated = 0
        self._searched_at = 0  # the bytes in use when the graph was last searched
        self._reserved = 0
        self._pinned_cache = 0  # what emptying the cache could not free
        self._room = 0  # the card without the CUDA contexts and other programs
        self._was_short = False
        self._has_larger_input = False
        self._asks_for_all = False
        self._turn_began = 0.0

    # The figures.

    def use(self, device: torch.device) -> None:
        """Say which GPU the rank works on."""
        if device != self.device:
            self.device = device
            self.ledger.own.card = 1 + zlib.crc32(gpu_uuid(device.index).encode())
            self._skip_ahead()
            self._measure_room()

    def _skip_ahead(self) -> None:
        """Look at the allocator, where the growth since the last look is not that of a layer."""
        leap = self._work.leap
        self._look()
        self._work.leap = leap

    def _measure_room(self) -> None:
        self.ledger.find_mates()
        free, _ = torch.cuda.mem_get_info(self.device)
        self._room = free + self._reserved + self._of_mates()

    def _of_mates(self) -> int:
        return sum(row.reserved for row in self.ledger.mates)

    def _share(self) -> float:
        return self._room / (1 + len(self.ledger.mates))

    def _wanted(self) -> int:
        """What the next rank to run may need. Ranks are alike, so it is the most that any has."""
        return max(row.wanted for row in (self.ledger.own, *self.ledger.mates))

    def _keep(self) -> float:
        """What a rank may hold while another runs."""
        return (self._room - self._wanted()) / max(len(self.ledger.mates), 1)

    def _excess(self) -> float:
        """What must leave the card, so that the rank holds no more than that."""
        return self._allocated + self._pinned_cache - self._keep()

    def _limit(self) -> float:
        """What this rank may have allocated at a look, so that it gets to the next."""
        work = self._work
        if not work.is_lockstep:
            return self._room - self._of_mates() - _MARGIN * work.leap
        budget = _FIRST_BUDGET if work.is_learning and self.in_forward else _BUDGET
        return min(budget * self._share(), self._keep()) - work.leap

    def _is_short(self) -> bool:
        return max(self._wanted(), _MARGIN * self._work.need) > self._share()

    def needs_turn(self) -> bool:
        is_over_share = self._wanted() > self._share()
        return bool(self.ledger.mates) and (self._work.is_learning or is_over_share)

    def _stats(self) -> Any:
        assert self.device is not None
        return torch._C._cuda_memoryStats(self.device.index)  # without the cost of its wrappers

    def _look(self) -> None:
        """Read the allocator, learn from it, and tell the others."""
        stats = self._stats()
        reserved = stats["reserved_bytes"]["all"]["current"]
        allocated = stats["allocated_bytes"]["all"]["current"]
        most_allocated = stats["allocated_bytes"]["all"]["peak"]
        allocations = stats["allocation"]["all"]["allocated"]
        work = self._work
        own = self.ledger.own
        if reserved > self._reserved:  # otherwise it may be the cache of other work
            work.peak = max(work.peak, reserved)
            work.need = max(work.need, reserved)
        work.need = max(work.need, allocated + self.parking.parked)
        if not self.has_room:  # or many layers have run since the last look
            highest = most_allocated if most_allocated > self._most_allocated else allocated
            work.leap = max(work.leap, reserved - self._reserved, highest - self._allocated)
        if allocations != self._allocations:
            own.is_lean = False
        self._allocations = allocations
        self._allocated = allocated
        self._most_allocated = most_allocated
        self._reserved = reserved
        own.reserved = reserved
        own.wanted = self._room if self._asks_for_all else int(work.wanted())

    def progress(self) -> object:
        """A value that changes when the rank allocates or gets the turn."""
        return self._stats()["allocation"]["all"]["allocated"], self.turns

    # The rank's progress.

    def begin(self, module: torch.nn.Module) -> None:
        """The forward of an outermost module begins."""
        with self._lock:
            self._skip_ahead()
            self._measure_room()
            is_again = id(module) == self._first_module
            if is_again and not self._is_in_mid_step():  # a gradient scaler may skip the step
                self._in_step = False
            if not self._in_step:
                self._choose_work(module, is_again)
            is_overdue = time.monotonic() > self._turn_began + _SLICE_SECONDS
            if is_again and is_overdue:
                self.hand_over_between_steps()

    def note_input(self, values: int) -> None:
        """An input that is larger than any before has the rest of the pass watched closely."""
        if values > self._work.largest_input:
            self._work.largest_input = values
            self._has_larger_input = True
            self.has_room = False

    def end(self) -> None:
        """The forward of an outermost module has ended."""
        self.in_forward = False
        if self.has_turn and self._in_step:  # so that a rank which goes idle can be made smaller
            self.parking.hook_saved()

    def _choose_work(self, module: torch.nn.Module, is_again: bool) -> None:
        work = self._works[torch.is_grad_enabled(), module.training]
        if is_again or work is not self._work:
            self._end_pass()
        if work is not self._work:
            self._work = work
            self._first_module = 0
            if not work.is_known:
                self._begin_learning(needs_room=self._was_short)
        self._first_module = self._first_module or id(module)
        self._in_step = torch.is_grad_enabled()

    def _begin_learning(self, *, needs_room: bool) -> None:
        self._work.is_learning = True
        self._asks_for_all = needs_room and not self.has_turn

    def _end_pass(self) -> None:
        work = self._work
        self._has_larger_input = False
        work.is_learning = False
        work.is_known = True
        work.known_need = work.need
        self._was_short |= _MARGIN * work.need > self._share()
        self._look()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._optimizers:  # it is about to make its state
            self._optimizers.add(optimizer)
            self._begin_learning(needs_room=False)
        self.proceed()

    def stepped(self) -> None:
        """An optimizer has taken its step."""
        with self._lock:
            self._look()
            self._end_pass()
            self._in_step = False
            self._first_module = 0
            self.hand_over_between_steps()

    def proceed(self) -> None:
        """Call this before the rank allocates more. It waits for the turn, and makes room."""
        self.threads.add(threading.get_native_id())
        with self._lock:
            self._look()
            work = self._work
            expected = max(_MARGIN * work.known_need, _HARMLESS * self._share())
            if work.need > expected and not work.is_learning and self.ledger.mates:
                is_crowded = self._reserved + self._of_mates() > self._room / 2
                self._begin_learning(needs_room=is_crowded)
            if self.has_turn and not self.needs_turn():
                self.hand_over()
        if self.needs_turn() and not self.has_turn:
            self._take_turn()
        is_unsure = work.is_learning or self._has_larger_input
        self.has_room = not (self.ledger.mates and (is_unsure or self._is_short()))
        if not self.has_room:
            with self._lock:
                self._park_beyond(self._limit())

    def _park_beyond(self, limit: float) -> None:
        excess = self._allocated - limit
        if excess <= 0:
            return
        batch = _BATCH * self._share()
        in_use = self._allocated + self.parking.parked
        has_changed = abs(in_use - self._searched_at) > batch / 4
        if has_changed:
            self._searched_at = in_use
        self.parking.park_saved(max(excess, batch), may_hook=has_changed)
        self._look()

    # The turns.

    def _take_turn(self) -> None:
        self.give_back()
        try:
            self.ledger.wait_for_turn()
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while time.monotonic() < deadline and self._others_hold_more():
                time.sleep(0.002)
        finally:
            with self._lock:
                self.has_turn = True
                self.turns += 1
                self._turn_began = time.monotonic()
                self._asks_for_all = False
                self._look()
                self._measure_room()

    def _others_hold_more(self) -> bool:
        keep = self._keep()
        return any(row.reserved > keep and not row.is_lean for row in self.ledger.mates)

    def give_back(self) -> None:
        """Shrink as far as is needed for another rank to run, and as is possible."""
        may_hook = threading.get_native_id() in self.threads
        with self._lock:
            self._look()
            if self._reserved > self._keep():
                self.parking.park_saved(self._excess(), may_hook=may_hook)
                self._look()
                cache = self._reserved - self._allocated
                if cache - self._pinned_cache > _WORTH_EMPTYING * self._share():
                    self._empty_cache()
                self.ledger.own.is_lean = True

    def _empty_cache(self) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.empty_cache()
        self.caches_emptied += 1
        self._look()
        self._pinned_cache = self._reserved - self._allocated

    def hand_over(self) -> None:
        with self._lock:
            if self.has_turn:
                try:
                    self.give_back()
                finally:
                    self.has_turn = False
                    self.ledger.end_turn()

    def _is_in_mid_step(self) -> bool:
        return self.parking.saved > _HARMLESS * self._share()

    def hand_over_between_steps(self) -> None:
        if not self._is_in_mid_step():
            self.hand_over()

    @contextmanager
    def waiting(self, *, may_move_all: bool) -> Iterator[None]:
        """Let the others have the card while the thread that runs the model waits for them."""
        with ExitStack() as stack:
            with self._lock:
                self._look()
                work = self._work
                is_running = self.has_turn or self.in_forward or self._in_step
                if is_running and self.needs_turn():
                    if not work.is_lockstep:
                        self.parking.hook_saved()  # which tells whether it is in mid-step
                    self._measure_room()
                    self.give_back()
                    excess = self._excess() if may_move_all else 0
                    stack.enter_context(self.parking.live_parked(excess))
                    self.give_back()
                    stack.callback(self._take_turn)
                self.hand_over()
                has_activations = self._is_in_mid_step() if self._in_step else self.in_forward
                if has_activations and not work.is_lockstep:
                    work.is_lockstep = True
                    work.peak = self._reserved
            yield

    def advice(self) -> str:
        """The figures and the way out, for an out-of-memory error."""
        with self._lock:
            self._look()
            self._measure_room()
        reason = (
            "The weights, gradients and optimizer state of all ranks must fit beside what one "
            "cannot move to the host: its largest layer, and the tensors that the script or a "
            "checkpoint holds."
        )
        if not self._works:
            reason = (
                "Ranks take turns and move tensors to the host only when they call an nn.Module "
                "that has parameters, and this one has called none, so all must fit at once."
            )
        return (
            f"{1 + len(self.ledger.mates)} ranks share this GPU. Their CUDA contexts and other "
            f"programs leave {gib(self._room)} of it. This rank holds {gib(self._reserved)}, with "
            f"{gib(self.parking.parked)} more on the host, and the others {gib(self._of_mates())}. "
            f"{reason} Use more GPUs, a larger one, mixed precision or recomputation."
        )
