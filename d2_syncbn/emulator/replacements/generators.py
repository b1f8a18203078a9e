"""A random generator for each of the command's GPUs.

A real GPU's own generator has the state of its main virtual index. The others' states are in spare
generators, and are swapped in for a draw.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from .classes import replace_with_subclass
from .device_map import DeviceMap, as_device
from .patching import as_user_code, called_by_user_code, replace


class Generators:
    """The random state of each virtual GPU."""

    def __init__(self, device_map: DeviceMap) -> None:
        self._device_map = device_map
        self._visible = device_map.visible
        self._new = torch.Generator
        self._real: tuple[Any, ...] = ()
        self._spare: dict[int, Any] = {}
        device_map.on_move = self._move

    def start(self) -> None:
        """Call this when CUDA has started."""
        self._real = torch.cuda.default_generators

    def _spare_of(self, number: int) -> Any:
        if number not in self._spare:
            self._spare[number] = self._new(self._device_map.real(torch.device("cuda", number)))
            self._spare[number].seed()
        return self._spare[number]

    def of(self, number: int) -> Any:
        if self._device_map.is_main_index(number):
            return self._real[number % self._visible.real_count]
        return self._spare_of(number)

    def all(self) -> list[Any]:
        return [self.of(number) for number in range(self._visible.count)]

    def _move(self, real: int, old: int, new: int) -> None:
        self._spare_of(old).set_state(self._real[real].get_state())
        self._real[real].set_state(self._spare_of(new).get_state())

    @contextmanager
    def swapped_in(self, number: int) -> Iterator[None]:
        """Temporarily give the real GPU's generator the state of the virtual GPU ``number``."""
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
    with as_user_code():
        context.__enter__()
    try:
        yield
    finally:
        with as_user_code():
            context.__exit__(None, None, None)


def replace_generators(generators: Generators, device_map: DeviceMap) -> None:
    cuda = torch.cuda
    visible = device_map.visible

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
        return generators.of(device_map.number(as_device(device) or torch.device("cuda")))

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
        device_map.real(device)  # which refuses a GPU that the command does not have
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
            is_ours = (
                _ours is manual_seed_all or called_by_user_code()
            )  # torch.manual_seed calls that one
            return (_ours if is_ours else original)(*args, **kwargs)

        setattr(cuda, function.__name__, getattr(cuda.random, function.__name__))

    @replace(torch.random, "fork_rng")
    def fork(original: Any, *args: Any, **kwargs: Any) -> Any:
        context = original(*args, **kwargs)
        return _entered_for_command(context) if called_by_user_code() else context

    class Listed(tuple[Any, ...]):
        """``torch.cuda.default_generators``. It holds the real ones, which torch gets."""

        def _seen(self) -> Any:
            if not called_by_user_code():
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
    _replace_class(device_map)


def _replace_class(device_map: DeviceMap) -> None:
    """A generator on a GPU remembers the device that the command has asked for."""
    original: Any = torch.Generator

    def new(cls: type, device: Any = "cpu") -> Any:
        gpu = as_device(device)
        if gpu is None or not called_by_user_code():
            return original(device)
        made = original.__new__(cls, device_map.real(gpu))
        made._shown = gpu
        return made

    def initialize(self: Any, device: Any = "cpu") -> None:
        pass

    def device(self: Any) -> torch.device:
        return self._shown if called_by_user_code() else original.device.__get__(self)

    def clone_state(self: Any) -> Any:
        with as_user_code():
            return type(self)(self._shown).set_state(self.get_state())

    methods = {"__new__": new, "__init__": initialize, "clone_state": clone_state}
    replace_with_subclass("Generator", {**methods, "device": property(device)})
