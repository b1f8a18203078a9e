"""Reading a YAML or LazyConfig file and applying its overrides."""

import io
import logging
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import yaml
from detectron2.config import CfgNode, LazyConfig, get_cfg
from detectron2.utils.file_io import PathManager
from omegaconf import DictConfig, OmegaConf

from ..config import editable_copy
from ..core.errors import InputError
from ..data.text import decode
from ..extensions import extended_defaults, import_extensions, where_raised
from ..trust.configs import check_proposal_files, check_tags, check_targets
from ..trust.pickles import load_pickle
from . import Recipe, recipe_of
from .values import check_keys, dotted_keys, override_lazy, settle_values

MAX_YAML_BYTES = 4 << 20

_PACKAGE = Path(__file__).resolve().parents[1]
# Installed inside the package; in a checkout, beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def _read_yaml(path: str, modules: Sequence[ModuleType], trust: bool) -> dict[str, Any]:
    """A config merged with its bases."""

    class Files(CfgNode):
        @classmethod
        def _open_cfg(cls, filename: str) -> IO[bytes]:
            """As bytes, so that PyYAML follows a byte-order mark."""
            with PathManager.open(filename, "rb") as file:
                data = file.read(MAX_YAML_BYTES + 1)
            if len(data) > MAX_YAML_BYTES:
                raise InputError(
                    f"{filename} is over the limit of {MAX_YAML_BYTES >> 20} MiB for a config. "
                    "Check that it is the right file."
                )
            _refuse_no_break_spaces(decode(data), filename)
            root = yaml.compose(data, yaml.SafeLoader)
            if root is not None and not trust:
                check_tags(root, filename, modules)
            if not isinstance(root, yaml.MappingNode):
                raise InputError(
                    f"{filename} holds no settings. Write them as lines of KEY: value."
                )
            _refuse_repeated_keys(root, filename)
            return io.BytesIO(data)

    # fvcore warns of the Python tags, which have just been checked.
    logger = logging.getLogger("fvcore.common.config")
    with ExitStack() as stack:
        stack.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True
        return Files.load_yaml_with_base(path, allow_unsafe=True)


def _refuse_no_break_spaces(text: str, filename: str) -> None:
    """Text that was copied from a web page has them, and YAML takes them for letters."""
    for number, line in enumerate(text.splitlines(), 1):
        if re.match(r"[ -]*([\w.]+: *)?\xa0", line):
            raise InputError(
                f"Line {number} of {filename} has a no-break space, which YAML does not take for "
                "a space. Replace all of those with plain spaces."
            )


def _refuse_repeated_keys(node: yaml.MappingNode, filename: str) -> None:
    """PyYAML would silently drop the first of two blocks with one name."""
    lines: dict[str, int] = {}
    for key, value in node.value:
        name = str(key.value)
        line = key.start_mark.line + 1
        if name in lines and name != "<<":
            raise InputError(
                f"{filename} sets {name} on line {lines[name]} and again on line {line}, which "
                "would discard the first. Merge the two."
            )
        lines[name] = line
        if isinstance(value, yaml.MappingNode):
            _refuse_repeated_keys(value, filename)


def find_config(name: str) -> str:
    if PathManager.isfile(name):
        return name
    if Path(name).parent in (Path(), Path("configs")) and (CONFIGS / Path(name).name).is_file():
        return str(CONFIGS / Path(name).name)
    shipped = ", ".join(sorted(p.name for p in CONFIGS.iterdir() if p.suffix in (".yaml", ".py")))
    raise InputError(f"The config {name} does not exist. Give a path, or one of {shipped}.")


def load_recipe(
    name: str, overrides: Sequence[Any] = (), imports: Sequence[str] = (), *, trust: bool = False
) -> Recipe:
    """Read a YAML config, a .py config, or a run's dump of either.

    Any mistake is an `InputError` of one line.

    Args:
        imports: the modules that --import names.
        trust: let a YAML file run code. A .py file is code, and always runs.
    """
    path = find_config(name)
    flags = [word for word in overrides if str(word).startswith("--")]
    if flags:
        raise InputError(f"{flags[0]} comes after the config overrides. Put all flags first.")
    return recipe_of(_read(path, list(overrides), import_extensions(imports), trust))


def _read(path: str, overrides: list[Any], modules: list[ModuleType], trust: bool) -> Any:
    try:
        cfg = LazyConfig.load(path) if path.endswith(".py") else _stored(path, modules, trust)
        is_lazy = not isinstance(cfg, CfgNode)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot load {path}: {_explain(error)}") from None
    try:
        if is_lazy:
            override_lazy(cfg, overrides)
        else:
            _override_yaml(cfg, overrides, modules)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot apply the overrides to {path}: {_explain(error)}") from None
    needed = ["model", "train.device"] if is_lazy else []
    for key in needed:
        if OmegaConf.select(cfg, key, throw_on_resolution_failure=False) is None:
            raise InputError(f"{path} does not define {key}. A LazyConfig needs it.")
    return cfg


def _override_yaml(cfg: CfgNode, overrides: list[Any], modules: list[ModuleType]) -> None:
    if len(overrides) % 2:
        raise InputError(
            f"The overrides end with {overrides[-1]!r}, which leaves a key without a value. "
            "For a YAML config write KEY VALUE pairs, and quote a value that has spaces."
        )
    check_keys([str(key) for key in overrides[::2]], cfg, "The overrides set")
    cfg.merge_from_list(overrides)
    defaults = extended_defaults(modules, editable_copy(get_cfg()))
    settle_values(cfg, defaults)


def _stored(path: str, modules: list[ModuleType], trust: bool) -> Any:
    """A YAML config, or the dump of a LazyConfig."""
    if os.path.isfile(f"{path}.pkl"):  # detectron2 pickles a LazyConfig that YAML cannot hold
        path += ".pkl"
        cfg = load_pickle(path, trust=trust)
        if not isinstance(cfg, DictConfig):
            raise InputError(f"{path} holds no LazyConfig. Remove it.")
    else:
        loaded = _read_yaml(path, modules, trust)
        if {"model", "train"} <= loaded.keys():
            cfg = OmegaConf.create(loaded, flags={"allow_objects": True})
        else:
            cfg = _merge_yaml(CfgNode(loaded), path, modules)
    if not trust:
        if isinstance(cfg, DictConfig):
            check_targets(cfg, path, modules)
        check_proposal_files(cfg)
    return cfg


def config_of_run(folder: Path) -> str:
    if not (folder / "config.yaml").is_file():
        raise InputError(f"{folder} has no config.yaml. Give the OUTPUT_DIR of a training run.")
    return str(folder / "config.yaml")


def dumped_values(path: Path, *, trust: bool) -> dict[str, str]:
    """A dumped config as `Recipe.as_text` gives it, without building or checking its keys."""
    loaded = _read_yaml(str(path), (), trust)
    return recipe_of(OmegaConf.create(loaded, flags={"allow_objects": True})).as_text()


def _explain(error: Exception) -> str:
    advice = "Fix that and try again."
    if isinstance(error, yaml.reader.ReaderError):
        advice = "Save the file as UTF-8."
    elif isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return (
            f"line {error.problem_mark.line + 1} is not valid YAML ({error.problem}). Use plain "
            "spaces, not tabs or no-break spaces, and put a path that has backslashes in single "
            "quotes."
        )
    elif isinstance(error, RecursionError):
        return "it refers to itself. Check its _BASE_."
    elif "Non-existent" in str(error):
        advice = "Check the key's spelling, or --import the module that adds it."
    elif "Type mismatch" in str(error):
        advice = "Write a float as 1.0, and a list of one name as ['name']."
    return f"{where_raised(error)}. {advice}"


def _merge_yaml(loaded: CfgNode, path: str, modules: list[ModuleType]) -> CfgNode:
    cfg = extended_defaults(modules, editable_copy(get_cfg()))
    has_old_keys = "WEIGHT" in loaded.get("MODEL", ()) or "AUG_ON" in loaded.get("TEST", ())
    version = str(loaded.get("VERSION", cfg.VERSION))  # which may be in quotes
    if version == str(cfg.VERSION) and not has_old_keys:
        check_keys(dotted_keys(loaded), cfg, f"{path} sets")
        cfg.merge_from_other_cfg(loaded)
    else:
        cfg.merge_from_file(path)  # which upgrades the keys of an old version
    return cfg
