"""What the commands share: their config, their ranks, a trained model, and their output files."""

import argparse
import hashlib
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from ..compat import silence_iopath
from ..core.errors import InputError, format_list
from ..data.classes import check_class_order
from ..engine.saving.weights import load_weights
from ..launcher.launch import DEFAULT_TIMEOUT, start
from ..launcher.rank import Task
from ..migration.checkpoints import saved_setup
from ..recipe import Recipe
from ..recipe.files import load_recipe
from ..recipe.settings import device_type
from .hints import check_imports, folder_of_run

silence_iopath()  # here, so that it also holds in ranks that are spawned

_WRITTEN = ".d2_syncbn_files"


@dataclass
class Job:
    """A command's arguments. A config file runs once in a process, as it may register data sets."""

    args: argparse.Namespace

    @cached_property
    def recipe(self) -> Recipe:
        args = self.args
        is_resumed = getattr(args, "resume", False) or getattr(args, "resume_from", None)
        goes_on = is_resumed and not args.eval_only
        if goes_on:
            check_imports(folder_of_run(args), args)
        recipe = load_recipe(args.config_file, args.opts, args.imports, trust=args.trust)
        if is_resumed:
            recipe = _in_folder_of_config(recipe, args)
        if goes_on:
            check_imports(Path(recipe.settings.output_dir), args)
        return recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self.args,)  # a spawned rank is a new interpreter, which loads it again

    def launch(self, main: Callable[["Job"], object], virtual_ranks: int = 0) -> None:
        """Run ``main(job)`` on the GPUs that the launch flags ask for."""
        args = self.args
        task = Task(main, (self,), self.recipe.settings.device, timedelta(seconds=args.timeout))
        start(
            task,
            gpus=args.num_gpus,
            machines=args.num_machines,
            machine=args.machine_rank,
            url=args.dist_url,
            start_method=_start_method(task),
            ranks=args.num_ranks,
            virtual_ranks=virtual_ranks,
        )


def _in_folder_of_config(recipe: Recipe, args: argparse.Namespace) -> Recipe:
    """A run's own config stands for the folder that it is in now, which may be a copy."""
    folder = folder_of_run(args)
    overridden = [str(word).partition("=")[0].lstrip("+") for word in args.opts]
    if folder is None or recipe.key("output_dir") in overridden:
        return recipe
    is_there = folder.resolve() == Path(recipe.settings.output_dir).resolve()
    return recipe if is_there else recipe.changed(output_dir=str(folder))


def _start_method(task: Task) -> str:
    """Fork CPU ranks, which saves their imports. It is safe before any torch operator has run."""
    return "fork" if device_type(task.device) == "cpu" and sys.platform == "linux" else "spawn"


def start_here(
    main: Callable[..., object],
    arguments: tuple[Any, ...],
    gpus: int,
    device: str = "cpu",
    *,
    virtual_ranks: int = 0,
    fresh: bool = False,
) -> None:
    """Run ``main`` in new processes on this machine alone, also inside a job of SLURM's.

    Args:
        fresh: each is a new interpreter, also on the CPU.
    """
    task = Task(main, arguments, device, DEFAULT_TIMEOUT)
    method = "spawn" if fresh else _start_method(task)
    start(task, gpus=gpus, start_method=method, virtual_ranks=virtual_ranks, alone=True)


def load_trained(
    recipe: Recipe,
    path: str,
    key: str,
    *,
    trust: bool,
    for_test_sets: bool = False,
    needs_statistics: bool = True,
) -> tuple[nn.Module, dict[str, Any]]:
    """The recipe's model, all filled from a checkpoint, and that file's other entries.

    Args:
        key: the config key or flag that gave the path, for messages.
        for_test_sets: refuse a model whose classes are in another order than theirs.
        needs_statistics: False lets the file lack the running statistics of trained BN layers.
    """
    model = recipe.complete_model()
    rest = load_weights(
        model, path, key, complete=True, needs_statistics=needs_statistics, trust=trust
    )
    if for_test_sets:
        trained_with = saved_setup(rest).get("class_names")
        check_class_order(trained_with, recipe.class_names("test"), "Cannot evaluate")
    return model, rest


def check_other_file(source: str, output: str) -> None:
    if os.path.exists(source) and os.path.exists(output) and os.path.samefile(source, output):
        raise InputError(f"The output would overwrite {source}. Give it another name.")


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Refuse to replace a file that no command wrote, or that was changed since."""
    listing = folder / _WRITTEN
    known = listing.read_text().split() if listing.is_file() else []
    paths = [folder / name for name in names if os.path.lexists(folder / name)]
    foreign = [path.name for path in paths if not path.is_file() or _digest(path) not in known]
    if foreign:
        raise InputError(
            f"{folder} has {format_list(foreign, 3)}, which this command did not write and would "
            "replace. Move that away, or name another output."
        )


def note_written(path: Path) -> None:
    with (path.parent / _WRITTEN).open("a") as listing:
        listing.write(_digest(path) + "\n")
