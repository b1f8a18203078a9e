"""What the commands share: loading a config and starting its ranks."""

import argparse
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode, LazyConfig, get_cfg
from detectron2.utils.file_io import PathManager

from ..compat import silence_iopath
from ..config import add_syncbn_config
from ..core.errors import InputError
from ..launcher.launch import start
from ..launcher.rank import Task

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
    """A ``CfgNode`` with our keys, or for a .py file a LazyConfig."""
    path = find_config(name)
    if flags := [word for word in overrides if str(word).startswith("--")]:
        raise InputError(f"{flags[0]} comes after the config overrides. Put all flags first.")
    if path.endswith(".py"):
        if bad := [word for word in overrides if "=" not in word]:
            raise InputError(f"{bad[0]!r} is not an override for a .py config. Write key=value.")
        return LazyConfig.apply_overrides(LazyConfig.load(path), overrides)
    cfg = get_cfg()
    add_syncbn_config(cfg)
    try:
        cfg.merge_from_file(path)
        cfg.merge_from_list(overrides)
    except (AssertionError, KeyError, ValueError, OSError, yaml.YAMLError) as error:
        raise InputError(
            f"Cannot load {path} with its overrides: {error}. Check that key and its value; "
            "overrides are KEY VALUE pairs."
        ) from None
    return cfg


def load_yaml_config(args: argparse.Namespace) -> CfgNode:
    if args.config_file.endswith(".py"):
        raise InputError(f"{args.command} takes a YAML config, and {args.config_file} is not one.")
    return load_config(args.config_file, args.opts)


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
    device = device.partition(":")[0]
    # A command has run no torch operator yet, so it can fork, which saves each rank its imports.
    method = "fork" if device == "cpu" and sys.platform == "linux" else "spawn"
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
