"""A random generator for each of the command's GPUs.

A real GPU's own generator has the state of the number that it is home to. The others' states are in
spare generators, and are lent to it for a draw.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from .classes import subclass_in_place
from .numbers import Numbers, as_device
from .patching import for_command, is_command, replace


class Generators:
    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self._visible = numbers.visible
        self._new = torch.Generator
        self._real: tuple[Any, ...] = ()
        self._spare: dict[int, Any] = {}
        numbers.on_move = self._move

    def start(self) -> None:
        """Call this when CUDA has started."""
        self._real = torch.cuda.default_generators

    def _spare_of(self, number: int) -> Any:
        if number not in self._spare:
            self._spare[number] = self._new(self._numbers.real(torch.device("cuda", number)))
            self._spare[number].seed()
        return self._spare[number]

    def of(self, number: int) -> Any:
        if self._numbers.is_home(number):
            return self._real[number % self._visible.real_count]
        return self._spare_of(number)

    def all(self) -> list[Any]:
        return [self.of(number) for number in range(self._visible.count)]

    def _move(self, real: int, old: int, new: int) -> None:
        self._spare_of(old).set_state(self._real[real].get_state())
        self._real[real].set_state(self._spare_of(new).get_state())

    @contextmanager
    def lent(self, number: int) -> Iterator[None]:
        """Let an operator on a number that is not at home draw from that number's generator."""
        real = self._real[number % self._visible.real_count]
        spare = self._spare_of(number)
        own = real.get_state()
        lent = spare.get_state()
        real.set_state(lent)
        try:
            yield
        finally:
            spare.set_state(real.get_state())
            real.set_state(own)
        if torch._C._current_graph_task_id() != -1 and not spare.get_state().equal(lent):
            raise RuntimeError(
                f"A backward draws random numbers on GPU {number}, which is not this process's "
                "main one. `d2-syncbn run` cannot repeat those for a checkpoint. Use more GPUs."
            )


def _named(generator: Any, number: int) -> Any:
    """A generator that shares this one's state, and says that it is on the GPU ``number``."""
    with suppress(RuntimeError):  # only CUDA's generators can share a state
        return torch.Generator(torch.device("cuda", number)).graphsafe_set_state(generator)
    return generator


@contextmanager
def _entered_for_command(context: Any) -> Iterator[None]:
    with for_command():
        context.__enter__()
    try:
        yield
    finally:
        with for_command():
            context.__exit__(None, None, None)


def replace_generators(generators: Generators, numbers: Numbers) -> None:
    cuda = torch.cuda
    visible = numbers.visible

    def when_started(work: Callable[[], object], **kind: bool) -> None:
        visible.update()
        if visible.real_count:
            cuda._lazy_call(work, **kind)
        else:
            work()

    def started() -> None:
        visible.update()
        if visible.real_count:
            cuda.init()

    def of(device: Any = "cuda") -> Any:
        return generators.of(numbers.number(as_device(device) or torch.device("cuda")))

    def manual_seed(seed: int) -> None:
        when_started(lambda: of().manual_seed(int(seed)), seed=True)

    def manual_seed_all(seed: int) -> None:
        when_started(lambda: [g.manual_seed(int(seed)) for g in generators.all()], seed_all=True)

    def initial_seed() -> int:
        started()
        return of().initial_seed()

    def get_rng_state(device: Any = "cuda") -> Tensor:
        started()
        return of(device).get_state()

    def get_rng_state_all() -> list[Tensor]:
        started()
        return [generator.get_state() for generator in generators.all()]

    def set_rng_state(new_state: Tensor, device: Any = "cuda") -> None:
        numbers.real(device)  # which refuses a GPU that the command does not have
        state = new_state.clone()
        when_started(lambda: of(device).set_state(state))

    def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
        for number, state in enumerate(new_states):
            set_rng_state(state, number)

    ours: list[Callable[..., Any]] = [manual_seed, manual_seed_all, initial_seed]
    ours += [get_rng_state, get_rng_state_all, set_rng_state, set_rng_state_all]
    for function in ours:

        @replace(cuda.random, function.__name__)
        def choose(original: Any, *args: Any, _ours: Any = function, **kwargs: Any) -> Any:
            is_ours = _ours is manual_seed_all or is_command()  # torch.manual_seed calls that one
            return (_ours if is_ours else original)(*args, **kwargs)

        setattr(cuda, function.__name__, getattr(cuda.random, function.__name__))

    @replace(torch.random, "fork_rng")
    def fork(original: Any, *args: Any, **kwargs: Any) -> Any:
        context = original(*args, **kwargs)
        return _entered_for_command(context) if is_command() else context

    class Listed(tuple[Any, ...]):
        """``torch.cuda.default_generators``. It holds the real ones, which torch gets."""

        def _seen(self) -> Any:
            if not is_command():
                return generators._real
            return tuple(map(_named, generators.all(), range(visible.count)))

        def __getitem__(self, index: Any) -> Any:
            return self._seen()[index]

        def __iter__(self) -> Iterator[Any]:
            return iter(self._seen())

        def __len__(self) -> int:
            return len(self._seen())

    def start() -> None:
        generators.start()
        cuda.default_generators = Listed(cuda.default_generators)

    when_started(start)
    _replace_class(numbers)


def _replace_class(numbers: Numbers) -> None:
    """A generator on a GPU remembers the device that the command has asked for."""
    original: Any = torch.Generator

    def new(cls: type, device: Any = "cpu") -> Any:
        gpu = as_device(device)
        if gpu is None or not is_command():
            return original(device)
        made = original.__new__(cls, numbers.real(gpu))
        made._shown = gpu
        return made

    def initialize(self: Any, device: Any = "cpu") -> None:
        pass

    def device(self: Any) -> torch.device:
        return self._shown if is_command() else original.device.__get__(self)

    def clone_state(self: Any) -> Any:
        with for_command():
            return type(self)(self._shown).set_state(self.get_state())

    methods = {"__new__": new, "__init__": initialize, "clone_state": clone_state}
    subclass_in_place("Generator", {**methods, "device": property(device)})
