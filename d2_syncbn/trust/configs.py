"""Checking that a stored config names nothing but the parts that runs are built from."""

import ast
import builtins
import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml
from detectron2.utils.file_io import PathManager
from detectron2.utils.registry import locate
from omegaconf import DictConfig, OmegaConf
from torch import nn

from .pickles import Untrusted, load_pickle

_PYTHON_TAG = "tag:yaml.org,2002:python/"
_PLAIN_TAGS = ("tuple", "list", "dict", "str", "int", "float", "bool", "none", "bytes", "complex")
# The objects that dumps of detectron2's own LazyConfigs hold.
_OBJECTS = ("functools.partial", "detectron2.layers.shape_spec.ShapeSpec")
_LIBRARIES = ("detectron2", "fvcore", "torch", "torchvision", "d2_syncbn")
# Any class of these packages may be built. Their functions, some of which load files, may not.
_CLASSES_OF = (
    *(f"detectron2.{name}" for name in ("modeling", "layers", "solver", "data", "projects")),
    *(f"detectron2.{name}" for name in ("evaluation", "structures", "engine.hooks")),
    *("fvcore.common.param_scheduler", "fvcore.transforms", "fvcore.nn"),
    *("torch.nn.modules", "torch.optim", "torch.utils.data.sampler"),
    *("torchvision.transforms", "torchvision.ops"),
    *(f"d2_syncbn.{name}" for name in ("core.batch_norm", "core.sampling", "samplers")),
    *(f"d2_syncbn.{name}" for name in ("modeling", "evaluation", "engine.hooks")),
    "d2_syncbn.precise_bn_hook",
)
_BUILDS_ANYTHING = "detectron2.modeling.mmdet_wrapper"
_FUNCTIONS = {
    "detectron2": """make_stage make_default_stages get_norm get_default_optimizer_params
        get_vit_lr_decay_rate get_detection_dataset_dicts build_detection_train_loader
        build_detection_test_loader repeat_factors_from_category_frequency""",
    "d2_syncbn": """build_train_loader build_test_loader build_evaluator new_sync_group World Node
        Contiguous PreciseBN""",
    "torch": "relu relu_ leaky_relu gelu silu",
}
_ARITHMETIC: tuple[type, ...] = (
    ast.Expression,
    ast.Constant,
    ast.List,
    ast.Tuple,
    ast.BinOp,
    ast.UnaryOp,
    ast.Name,
    ast.ListComp,
    ast.comprehension,
    ast.Call,
    ast.operator,
    ast.unaryop,
    ast.expr_context,
)
_ARITHMETIC_FUNCTIONS = {"int", "float", "round", "range", "min", "max", "list", "tuple"}
_RESOLVER = re.compile(r"\$\{\s*(?!oc\.env\s*:)([^}:]*|.*\$\{.*):")
_ENVIRONMENT = re.compile(r"\$\{\s*oc\.env\s*:")


def _is_arithmetic(text: str) -> bool:
    """Whether the expression only computes numbers, as RetinaNet's anchor sizes do."""
    try:
        nodes = list(ast.walk(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, ValueError):
        return False
    loops = [node for node in nodes if isinstance(node, ast.comprehension)]
    variables = {loop.target.id for loop in loops if isinstance(loop.target, ast.Name)}
    # Outside its loop, a variable's name would stand for a built-in or a global.
    if any(hasattr(builtins, name) or hasattr(yaml.constructor, name) for name in variables):
        return False
    for node in nodes:
        if not isinstance(node, _ARITHMETIC):
            return False
        if isinstance(node, ast.Constant) and not isinstance(node.value, int | float):
            return False
        if isinstance(node, ast.Name) and node.id not in variables | _ARITHMETIC_FUNCTIONS:
            return False
        if isinstance(node, ast.Call) and ast.unparse(node.func) not in _ARITHMETIC_FUNCTIONS:
            return False
    return True


def _is_part(value: Any, imports: Sequence[ModuleType]) -> bool:
    home = getattr(value, "__module__", None) or ""
    package = home.partition(".")[0]
    if package not in _LIBRARIES:
        is_asked_for = any(package == module.__name__.partition(".")[0] for module in imports)
        return is_asked_for or (isinstance(value, type) and issubclass(value, nn.Module))
    if isinstance(value, type):
        return home.startswith(_CLASSES_OF) and home != _BUILDS_ANYTHING
    return getattr(value, "__name__", "") in _FUNCTIONS.get(package, "").split()


def _names_a_part(name: str, imports: Sequence[ModuleType]) -> bool:
    """Looking a name up imports its modules, so only our libraries' may be new to the process."""
    package = name.partition(".")[0]
    is_asked_for = any(package == module.__name__.partition(".")[0] for module in imports)
    is_loaded = name.rpartition(".")[0] in sys.modules
    # Special attributes such as __globals__ lead anywhere. A script's own module is the exception.
    path = name.replace("__main__.", "", 1) if is_loaded else name
    if "__" in path:
        return False
    if not (package in _LIBRARIES or is_asked_for or is_loaded):
        return False
    try:
        return _is_part(locate(name), imports)
    except Exception:
        return False


def _nodes(root: yaml.Node) -> Iterator[yaml.Node]:
    found = [root]
    seen = {id(root)}
    for node in found:
        yield node
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        found += [child for child in children if id(child) not in seen]
        seen.update(map(id, children))


def _is_harmless(node: yaml.Node, kind: str, name: str, imports: Sequence[ModuleType]) -> bool:
    if kind == "name":
        return _names_a_part(name, imports)
    if (kind, name) == ("object/apply", "eval") and isinstance(node, yaml.SequenceNode):
        texts = [argument.value for argument in node.value]
        return len(texts) == 1 and isinstance(texts[0], str) and _is_arithmetic(texts[0])
    return kind in _PLAIN_TAGS or (kind.startswith("object") and name in _OBJECTS)


def check_tags(root: yaml.Node, source: object, imports: Sequence[ModuleType] = ()) -> None:
    """Refuse a YAML document whose loading would run code."""
    wanted = []
    for node in _nodes(root):
        if node.tag.startswith(_PYTHON_TAG):
            kind, _, name = node.tag.removeprefix(_PYTHON_TAG).partition(":")
            if not _is_harmless(node, kind, name, imports):
                wanted.append(name or kind)
    if wanted:
        raise Untrusted.of(source, wanted)


def _refused_in(value: Any, imports: Sequence[ModuleType]) -> Iterator[str]:
    if isinstance(value, str) and (_RESOLVER.search(value) or _ENVIRONMENT.search(value)):
        yield value
    elif isinstance(value, partial):
        if value.args or "proposal_files" in value.keywords:
            yield repr(value)
        yield from _refused_in(value.keywords, imports)
    elif isinstance(value, Mapping):
        target = value.get("_target_")
        is_foreign_name = isinstance(target, str) and not _names_a_part(target, imports)
        if is_foreign_name or isinstance(target, Mapping):
            yield str(target)
        yield from _refused_in(list(value.values()), imports)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _refused_in(item, imports)
    elif not callable(value) and hasattr(value, "__dict__"):
        yield from _refused_in(vars(value), imports)


def _mark_of(dump: bytes) -> Path:
    """The file that says that this user has written a dump. A download cannot bring it along."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "d2_syncbn", "own_configs", hashlib.sha256(dump).hexdigest())


def note_own_dump(dump: bytes) -> None:
    """Let a dump of the user's own read the environment, as the config that it is of did."""
    if b"oc.env" in dump:
        with suppress(OSError):  # it then needs --trust
            _mark_of(dump).parent.mkdir(parents=True, exist_ok=True)
            _mark_of(dump).touch()


def check_targets(cfg: DictConfig, source: str, imports: Sequence[ModuleType]) -> None:
    """Refuse a dumped LazyConfig that would build something else than the parts of a run.

    A resolver could make a new ``_target_``, and the environment could send a secret to a URL.
    """
    wanted = list(_refused_in(OmegaConf.to_container(cfg), imports))
    with PathManager.open(source, "rb") as file:
        is_own = os.path.exists(_mark_of(file.read()))
    if is_own:
        wanted = [
            text for text in wanted if not _ENVIRONMENT.search(text) or _RESOLVER.search(text)
        ]
    if wanted:
        raise Untrusted.of(source, wanted)


def _proposal_files(node: Any, is_inside: bool = False) -> Iterator[str]:
    if isinstance(node, str):
        if is_inside:
            yield node
    elif isinstance(node, Mapping):
        for key in node:
            if "proposal_files" in str(key).lower():
                yield from _proposal_files(node[key], True)
            elif not (isinstance(node, DictConfig) and _is_unset(node, key)):
                yield from _proposal_files(node[key], is_inside)
    elif isinstance(node, Sequence) and not isinstance(node, bytes):
        for item in node:
            yield from _proposal_files(item, is_inside)


def _is_unset(node: DictConfig, key: Any) -> bool:
    """A reference is checked at the place that it refers to."""
    return OmegaConf.is_missing(node, key) or OmegaConf.is_interpolation(node, key)


def check_proposal_files(cfg: Any) -> None:
    """detectron2 unpickles the files of precomputed proposals that a config names."""
    for name in set(_proposal_files(cfg)):
        if name.startswith("detectron2://") and ".." not in name:
            continue  # the model zoo's
        if "://" in name or os.path.isfile(name):
            load_pickle(PathManager.get_local_path(name), trust=False)
