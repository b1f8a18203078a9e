"""--seed: repeatable random numbers wherever a process would have taken the system's.

A generator is seeded again whenever the process learns more of who it is, until the command seeds
it. So streams that differ without --seed differ with it.
"""

import hashlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..options import all_gpus, asked_gpus, current_options
from .patching import replace

_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID")

_identity: list[object] = []
_ours: dict[str, Callable[[int], object]] = {}  # how to seed each generator that is still ours
_forks = [0]


def _seed_for(name: str) -> int:
    digest = hashlib.sha256(repr((name, *_identity)).encode()).digest()
    return int.from_bytes(digest[:4], "little") >> 1


def identify(*more: object) -> None:
    if _identity:
        _identity.extend(more)
        for name, seed in list(_ours.items()):
            seed(_seed_for(name))
            _ours[name] = seed  # which a call of the replaced function has dropped


def adopt(name: str, seed: Callable[[int], object], *setters: tuple[Any, str]) -> None:
    """Seed a generator, until the command calls one of the ``setters``."""
    if not _identity:
        return
    seed(_seed_for(name))
    _ours[name] = seed
    for owner, setter in setters:

        @replace(owner, setter)
        def set_by_command(original: Any, *args: Any, **kwargs: Any) -> Any:
            _ours.pop(name, None)
            return original(*args, **kwargs)


def start() -> None:
    options = current_options()
    own_gpus = None if asked_gpus() == all_gpus(options.ranks) else asked_gpus()
    _identity.extend([options.seed, own_gpus, *map(os.environ.get, _VARIABLES)])


def _count_fork() -> None:
    _forks[0] += 1


def in_random(random: ModuleType) -> None:
    seed = random.seed

    def in_child() -> None:
        """Python seeds this generator afresh in a fork. NumPy's and torch's CPU's are inherited."""
        _ours.pop("numpy", None)
        _ours.pop("torch", None)
        _ours["random"] = seed
        identify("fork", _forks[0])

    adopt("random", seed, (random, "seed"), (random, "setstate"))
    if _identity:
        os.register_at_fork(before=_count_fork, after_in_child=in_child)


def in_numpy(random: ModuleType) -> None:
    adopt("numpy", random.seed, (random, "seed"), (random, "set_state"))


def in_torch(torch: ModuleType) -> None:
    cpu = torch.default_generator
    given: list[int] = []

    def seed_cpu(seed: int) -> None:
        if not given or cpu.initial_seed() == given[-1]:  # the generator has many setters
            given.append(cpu.manual_seed(seed).initial_seed())

    adopt("torch", seed_cpu)
    cuda = torch.cuda
    seed_all = cuda.manual_seed_all

    def seed_gpus(seed: int) -> None:
        if not cuda._is_in_bad_fork():
            seed_all(seed)

    setters = ("manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all")
    adopt("cuda", seed_gpus, *((cuda, setter) for setter in setters))


def in_spawn(spawn: ModuleType) -> None:
    @replace(spawn, "prepare")
    def prepare(original: Any, data: dict[str, Any]) -> None:
        identify(data.get("name"))
        original(data)


def in_detectron2(env: ModuleType) -> None:
    if not _identity:
        return

    @replace(env, "seed_all_rng")
    def seed_all(original: Any, seed: int | None = None) -> None:
        """Its default, for SEED -1, comes from the clock."""
        original(_seed_for("detectron2") if seed is None else seed)
