"""--seed: repeatable random numbers wherever a process would have taken the system's.

A generator is seeded again whenever the process learns more of who it is, until the command seeds
it. So streams that differ without --seed differ with it.
"""

import hashlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..options import current_options, initial_visible_devices, requested_visible_devices
from .patching import replace

_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID")

_identity: list[object] = []
_seeders: dict[str, Callable[[int], object]] = {}  # how to seed each generator that is still ours
_forks = [0]


def _seed_for(name: str) -> int:
    digest = hashlib.sha256(repr((name, *_identity)).encode()).digest()
    return int.from_bytes(digest[:4], "little") >> 1


def extend_identity(*more: object) -> None:
    """Mix more facts, such as the rank, into the process's seeds, and seed its generators again."""
    if _identity:
        _identity.extend(more)
        for name, seed in list(_seeders.items()):
            seed(_seed_for(name))
            _seeders[name] = seed  # which a call of the replaced function has dropped


def seed_by_default(name: str, seed: Callable[[int], object], *setters: tuple[Any, str]) -> None:
    """Seed a generator, until the command calls one of the ``setters``."""
    if not _identity:
        return
    seed(_seed_for(name))
    _seeders[name] = seed
    for owner, setter in setters:

        @replace(owner, setter)
        def set_by_command(original: Any, *args: Any, **kwargs: Any) -> Any:
            _seeders.pop(name, None)
            return original(*args, **kwargs)


def start() -> None:
    options = current_options()
    own_gpus = (
        None
        if requested_visible_devices() == initial_visible_devices(options.ranks)
        else requested_visible_devices()
    )
    _identity.extend([options.seed, own_gpus, *map(os.environ.get, _VARIABLES)])


def _count_fork() -> None:
    _forks[0] += 1


def patch_random(random: ModuleType) -> None:
    seed = random.seed

    def in_child() -> None:
        """Python seeds this generator afresh in a fork. NumPy's and torch's CPU's are inherited."""
        _seeders.pop("numpy", None)
        _seeders.pop("torch", None)
        _seeders["random"] = seed
        extend_identity("fork", _forks[0])

    seed_by_default("random", seed, (random, "seed"), (random, "setstate"))
    if _identity:
        os.register_at_fork(before=_count_fork, after_in_child=in_child)


def patch_numpy(random: ModuleType) -> None:
    seed_by_default("numpy", random.seed, (random, "seed"), (random, "set_state"))


def patch_torch(torch: ModuleType) -> None:
    cpu = torch.default_generator
    given: list[int] = []

    def seed_cpu(seed: int) -> None:
        if not given or cpu.initial_seed() == given[-1]:  # the generator has many setters
            given.append(cpu.manual_seed(seed).initial_seed())

    seed_by_default("torch", seed_cpu)
    cuda = torch.cuda
    seed_all = cuda.manual_seed_all

    def seed_gpus(seed: int) -> None:
        if not cuda._is_in_bad_fork():
            seed_all(seed)

    setters = ("manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all")
    seed_by_default("cuda", seed_gpus, *((cuda, setter) for setter in setters))


def patch_spawn(spawn: ModuleType) -> None:
    @replace(spawn, "prepare")
    def prepare(original: Any, data: dict[str, Any]) -> None:
        extend_identity(data.get("name"))
        original(data)


def patch_detectron2(env: ModuleType) -> None:
    if not _identity:
        return

    @replace(env, "seed_all_rng")
    def seed_all(original: Any, seed: int | None = None) -> None:
        """Its default, for SEED -1, comes from the clock."""
        original(_seed_for("detectron2") if seed is None else seed)
