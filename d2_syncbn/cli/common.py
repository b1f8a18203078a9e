"""What the commands share: loading a config and starting its ranks."""

import argparse
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager

from ..compat import silence_iopath
from ..core.errors import InputError
from ..extensions import import_extensions
from ..launcher.launch import start
from ..launcher.rank import Task
from ..recipe.files import read_config
from .arguments import requested_imports

silence_iopath()  # here, so that it also holds in ranks that are spawned

_PACKAGE = Path(__file__).parents[1]
# Installed inside the package; in a checkout, beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def find_config(name: str) -> str:
    if PathManager.isfile(name):
        return name
    if Path(name).parent in (Path(), Path("configs")) and (CONFIGS / Path(name).name).is_file():
        return str(CONFIGS / Path(name).name)
    shipped = ", ".join(sorted(p.name for p in CONFIGS.iterdir() if p.suffix in (".yaml", ".py")))
    raise InputError(f"The config {name} does not exist. Give a path, or one of {shipped}.")


def load_config(name: str, overrides: list[Any]) -> Any:
    """A ``CfgNode`` with our keys, or a LazyConfig from a .py file or from its dump."""
    path = find_config(name)
    if flags := [word for word in overrides if str(word).startswith("--")]:
        raise InputError(f"{flags[0]} comes after the config overrides. Put all flags first.")
    import_extensions(requested_imports)
    return read_config(path, overrides)


def load_yaml_config(args: argparse.Namespace) -> CfgNode:
    cfg = load_config(args.config_file, args.opts)
    if not isinstance(cfg, CfgNode):
        raise InputError(f"{args.command} takes a YAML config, and {args.config_file} is not one.")
    return cfg


def device_type(device: object) -> str:
    """The "cuda" of "cuda:1". A name that torch cannot run on is an `InputError`."""
    with suppress(RuntimeError, AttributeError):
        kind = torch.device(str(device)).type
        if kind in ("cpu", "cuda") or getattr(torch, kind).is_available():
            return kind
    raise InputError(
        f"The device is {device!r}, which torch cannot use here. Set MODEL.DEVICE (for a .py "
        "config, train.device) to cuda or cpu."
    )


def _import_and_run(imports: list[str], main: Callable[..., object], *arguments: Any) -> None:
    """A spawned rank is a new interpreter, which has to repeat the command's --import."""
    requested_imports[:] = imports
    import_extensions(imports)
    main(*arguments)


def start_ranks(
    main: Callable[..., object],
    arguments: tuple[Any, ...],
    device: str,
    *,
    ranks: int,
    machines: int = 1,
    machine: int = 0,
    url: str | None = None,
    timeout: int = 1800,
) -> None:
    device = device_type(device)
    # A command has run no torch operator yet, so it can fork, which saves each rank its imports.
    method = "fork" if device == "cpu" and sys.platform == "linux" else "spawn"
    main = partial(_import_and_run, list(requested_imports), main)
    task = Task(main, arguments, device, timedelta(seconds=timeout))
    start(task, ranks, machines, machine, url, method)


def launch_command(main: Callable[..., object], args: argparse.Namespace, device: str) -> None:
    """Run ``main(args)`` on the ranks that the launch flags ask for."""
    start_ranks(
        main,
        (args,),
        device,
        ranks=args.num_gpus,
        machines=args.num_machines,
        machine=args.machine_rank,
        url=args.dist_url,
        timeout=args.timeout,
    )
