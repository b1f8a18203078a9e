"""Scheduling one rank's memory on a GPU that several ranks share.

The rank profiles each workload by reading its allocator. While all ranks fit at once, it does
nothing. Otherwise ranks take turns: one runs at a time, and frees enough memory for the next. Ranks
that synchronize inside a step, as for SyncBN, would change turns too often, so each offloads
activations to stay within an equal share, and they take turns only if that is not enough.

A turn is only advice: no result depends on it, and a rank that is idle loses it.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakSet

import torch

from .budget import MemoryBudget
from .host import gib
from .memory_table import SharedMemoryTable
from .offloader import ActivationOffloader
from .workload import MARGIN, Workload

# These are fractions of a rank's equal share of the card.
_NEGLIGIBLE = 1 / 8  # no rank needs care for that much
_BATCH = 1 / 32  # the least that is offloaded at a time, since each batch waits for the GPU

_SLICE_SECONDS = 0.5  # a rank that never has to wait releases its turn after that time
_WAIT_FOR_PEERS_SECONDS = 2.0  # for the others to make room


class SharedGPU:
    """Decides when the rank runs, and how much of the card it holds.

    Attributes:
        turns: how many the rank has taken.
        in_forward: whether a module is running, which the caller keeps up to date.
        has_room: whether the rank's work is known, and fits beside that of all others.
        threads: those that have run the model.
    """

    def __init__(self, memory_table: SharedMemoryTable) -> None:
        self.memory_table = memory_table
        self.budget = MemoryBudget(memory_table)
        self.offloader = ActivationOffloader(self.before_allocation)
        self.has_turn = False
        self.turns = 0
        self.caches_emptied = 0
        self.in_forward = False
        self.has_room = False
        self.threads = {threading.main_thread().native_id or 0}
        self._lock = self.offloader.lock
        self._workloads: dict[object, Workload] = defaultdict(Workload)
        self._optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()
        self._first_module = 0  # the id of the module with which a pass of that work begins
        self._in_step = False  # from a forward with gradients to the optimizer's step
        self._searched_at = 0  # the bytes in use when the graph was last searched
        self._has_exceeded_share = False
        self._turn_began = 0.0

    @property
    def device(self) -> torch.device | None:
        return self.budget.device

    def set_device(self, device: torch.device) -> None:
        """Say which GPU the rank works on."""
        if device != self.device:
            self.budget.set_device(device)
            self._measure_between_passes()

    def _measure_between_passes(self) -> None:
        self.budget.read_allocator(self.offloader.offloaded, is_one_layer=False)
        self.budget.measure_usable()

    def _read_allocator(self) -> None:
        """A rank that has room reads it only after many layers."""
        self.budget.read_allocator(self.offloader.offloaded, is_one_layer=not self.has_room)

    def needs_turn(self) -> bool:
        """Whether the ranks must run one at a time, since they may not all fit at once."""
        budget = self.budget
        is_over_share = budget.max_wanted() > budget.equal_share()
        return bool(self.memory_table.peers) and (budget.workload.is_profiling or is_over_share)

    def progress(self) -> object:
        """A value that changes when the rank allocates or gets the turn."""
        return self.budget.count_allocations(), self.turns

    # The rank's progress.

    def begin_forward(self, module: torch.nn.Module) -> None:
        """The forward of an outermost module begins."""
        with self._lock:
            self._measure_between_passes()
            is_again = id(module) == self._first_module
            if is_again and not self._is_in_mid_step():  # a gradient scaler may skip the step
                self._in_step = False
            if not self._in_step:
                self._select_workload(module, is_again)
            is_overdue = time.monotonic() > self._turn_began + _SLICE_SECONDS
            if is_again and is_overdue:
                self.release_turn_between_steps()

    def track_input_size(self, values: int) -> None:
        """An input that is larger than any before has the rest of the pass watched closely."""
        if values > self.budget.workload.largest_input:
            self.budget.workload.largest_input = values
            self.budget.workload.has_larger_input = True
            self.has_room = False

    def end_forward(self) -> None:
        """After the model's forward, make its activations movable in case the rank goes idle."""
        self.in_forward = False
        if self.has_turn and self._in_step:  # so that a rank which goes idle can be made smaller
            self.offloader.hook_saved()

    def _select_workload(self, module: torch.nn.Module, is_again: bool) -> None:
        """Switch to the workload of this module's mode, and profile it if it is new."""
        workload = self._workloads[torch.is_grad_enabled(), module.training]
        if is_again or workload is not self.budget.workload:
            self._end_pass()
        if workload is not self.budget.workload:
            self.budget.workload = workload
            self._first_module = 0
            if not workload.is_profiled:
                self._begin_profiling(needs_room=self._has_exceeded_share)
        self._first_module = self._first_module or id(module)
        self._in_step = torch.is_grad_enabled()

    def _begin_profiling(self, *, needs_room: bool) -> None:
        self.budget.workload.is_profiling = True
        self.budget.wants_entire_gpu = needs_room and not self.has_turn

    def _end_pass(self) -> None:
        """Mark the current workload as profiled, after one entire step or forward."""
        workload = self.budget.workload
        workload.has_larger_input = False
        workload.is_profiling = False
        workload.is_profiled = True
        workload.profiled_demand = workload.peak_demand
        self._has_exceeded_share |= MARGIN * workload.peak_demand > self.budget.equal_share()
        self._read_allocator()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._optimizers:  # it is about to make its state
            self._optimizers.add(optimizer)
            self._begin_profiling(needs_room=False)
        self.before_allocation()

    def after_step(self) -> None:
        """An optimizer has taken its step."""
        with self._lock:
            self._read_allocator()
            self._end_pass()
            self._in_step = False
            self._first_module = 0
            self.release_turn_between_steps()

    def before_allocation(self) -> None:
        """Wait for this rank's turn if it needs one, and offload activations if memory is short."""
        self.threads.add(threading.get_native_id())
        with self._lock:
            self._read_allocator()
            workload = self.budget.workload
            negligible = _NEGLIGIBLE * self.budget.equal_share()
            has_grown = workload.peak_demand > max(MARGIN * workload.profiled_demand, negligible)
            if has_grown and not workload.is_profiling and self.memory_table.peers:
                self._begin_profiling(needs_room=self.budget.is_half_full())
            if self.has_turn and not self.needs_turn():
                self.release_turn()
        if self.needs_turn() and not self.has_turn:
            self._take_turn()
        may_not_fit = workload.may_grow() or self.budget.exceeds_equal_share()
        self.has_room = not (self.memory_table.peers and may_not_fit)
        if not self.has_room:
            with self._lock:
                self._offload_above(self.budget.running_limit(in_forward=self.in_forward))

    def _offload_above(self, limit: float) -> None:
        """Move saved activations to the host until at most ``limit`` bytes are allocated."""
        excess = self.budget.allocated - limit
        if excess <= 0:
            return
        batch = _BATCH * self.budget.equal_share()
        in_use = self.budget.allocated + self.offloader.offloaded
        has_changed = abs(in_use - self._searched_at) > batch / 4
        if has_changed:
            self._searched_at = in_use
        self.offloader.offload_saved(max(excess, batch), may_hook=has_changed)
        self._read_allocator()

    # The turns.

    def _take_turn(self) -> None:
        """Wait until this rank may run alone, and until the others have freed their memory."""
        self.release_memory()
        try:
            self.memory_table.wait_for_turn()
            deadline = time.monotonic() + _WAIT_FOR_PEERS_SECONDS
            while time.monotonic() < deadline and self.budget.peers_have_memory_to_release():
                time.sleep(0.002)
        finally:
            with self._lock:
                self.has_turn = True
                self.turns += 1
                self._turn_began = time.monotonic()
                self.budget.wants_entire_gpu = False
                self._read_allocator()
                self.budget.measure_usable()

    def release_memory(self) -> None:
        """Offload activations and empty the cache, as far as another rank needs in order to run."""
        may_hook = threading.get_native_id() in self.threads
        with self._lock:
            self._read_allocator()
            if self.budget.reserved > self.budget.idle_limit():
                self.offloader.offload_saved(self.budget.bytes_over_idle_limit(), may_hook=may_hook)
                self._read_allocator()
                if self.budget.is_cache_worth_emptying():
                    self._empty_cache()
                self.memory_table.own.cache_released = True

    def _empty_cache(self) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.empty_cache()
        self.caches_emptied += 1
        self._read_allocator()
        self.budget.note_emptied_cache()

    def release_turn(self) -> None:
        """Free memory and let the next rank run, if this rank has the turn."""
        with self._lock:
            if self.has_turn:
                try:
                    self.release_memory()
                finally:
                    self.has_turn = False
                    self.memory_table.end_turn()

    def _is_in_mid_step(self) -> bool:
        return self.offloader.saved > _NEGLIGIBLE * self.budget.equal_share()

    def release_turn_between_steps(self) -> None:
        """Release the turn, unless this rank still holds a step's activations."""
        if not self._is_in_mid_step():
            self.release_turn()

    @contextmanager
    def waiting(self, *, may_move_all: bool) -> Iterator[None]:
        """Let the others have the card while the thread that runs the model waits for them."""
        with ExitStack() as stack:
            with self._lock:
                self._read_allocator()
                workload = self.budget.workload
                is_running = self.has_turn or self.in_forward or self._in_step
                if is_running and self.needs_turn():
                    if not workload.syncs_in_step:
                        self.offloader.hook_saved()  # which tells whether it is in mid-step
                    self.budget.measure_usable()
                    self.release_memory()
                    excess = self.budget.bytes_over_idle_limit() if may_move_all else 0
                    stack.enter_context(self.offloader.live_offloaded(excess))
                    self.release_memory()
                    stack.callback(self._take_turn)
                self.release_turn()
                has_activations = self._is_in_mid_step() if self._in_step else self.in_forward
                if has_activations and not workload.syncs_in_step:
                    workload.syncs_in_step = True
                    workload.peak_reserved = self.budget.reserved
            yield

    def advice(self) -> str:
        """The figures and the way out, for an out-of-memory error."""
        with self._lock:
            self._read_allocator()
            self.budget.measure_usable()
        reason = (
            "The weights, gradients and optimizer state of all ranks must fit beside what one "
            "cannot move to the host: its largest layer, and the tensors that the script or a "
            "checkpoint holds."
        )
        if not self._workloads:
            reason = (
                "Ranks take turns and move tensors to the host only when they call an nn.Module "
                "that has parameters, and this one has called none, so all must fit at once."
            )
        budget = self.budget
        return (
            f"{1 + len(self.memory_table.peers)} ranks share this GPU. Their CUDA contexts and "
            f"other programs leave {gib(budget.usable)} of it. This rank holds "
            f"{gib(budget.reserved)}, with {gib(self.offloader.offloaded)} more on the host, and "
            f"the others {gib(budget.reserved_by_peers())}. {reason} Use more GPUs, a larger one, "
            "mixed precision or recomputation."
        )
