"""Reading a run's folder, ours or detectron2's, without running anything that it holds."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ...core.errors import InputError, describe
from ...data.text import brief, read_bytes
from ...engine.saving.folder import METRICS, RECORD, read_record
from ...engine.saving.plan import RunProgress
from ...engine.saving.search import peek_trainer_state, read_last_checkpoint_name
from ...recipe.files import MAX_YAML_BYTES
from ...recipe.metrics import known_mode
from ...recipe.text import flat_text
from ..summary import Curves, read_curves

# What a trainer logs beside the results of its evaluators.
_NO_SCORE = re.compile(
    r"(^|/)(lr|\w*time|eta_seconds|max_detections)$|"
    r"^(rpn|roi_head|fast_rcnn|mask_rcnn|stage\d|bn_audit|precise_bn|overlap)/"
)
_QUOTED_NUMBER = re.compile(r"^'(-?[\d.]+)'$")


class LeftOut(Exception):
    """Why a run does not count."""


@dataclass(frozen=True)
class Run:
    folder: Path
    setup: dict[str, str]  # the config without its seed and its folder, and the data's digests
    seed: str | None  # None if it was drawn and is not known
    curves: Curves
    steps: int
    scores: dict[str, float]


def read_run(folder: Path) -> Run:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give the OUTPUT_DIRs of training runs.")
    record = read_record(folder) if (folder / RECORD).exists() else {}
    config = record.get("config") or _dumped_config(folder / "config.yaml")
    curves = read_curves(folder / METRICS)
    if "total_loss" not in curves:
        raise LeftOut(f"its {METRICS} has no training step")
    state = peek_trainer_state(folder / read_last_checkpoint_name(folder))
    trained = max(curves["total_loss"])
    end = _planned_steps(folder, config, state) or trained
    if trained < end:
        raise LeftOut(f"it is unfinished, at iteration {trained} of {end}")
    scores = _last_scores(curves, end - _has_stopped(state))
    if not scores:
        raise LeftOut("it has no evaluation at the end of its training")
    setup = {"trainer": "d2_syncbn" if record else "detectron2", **record.get("data", {})}
    setup |= {key: value for key, value in config.items() if not _is_of_one_run(key)}
    seed = config.get("SEED", config.get("train.seed"))
    seed = str(state["d2_syncbn"].get("seed", seed) if state else seed)
    return Run(folder, setup, seed if seed.isdigit() else None, curves, trained, scores)


def _is_of_one_run(key: str) -> bool:
    return key.rpartition(".")[2].lower() in ("seed", "output_dir")


def _has_stopped(state: dict[str, Any] | None) -> bool:
    """Whether the run has ended early on purpose. It then logs its scores with its last step."""
    return state is not None and bool(RunProgress.of(state).stopped)


def _planned_steps(folder: Path, config: dict[str, str], state: dict[str, Any] | None) -> int:
    """It is 0 for a run that has ended after another number than its config names."""
    is_scaled = config.get("SOLVER.REFERENCE_WORLD_SIZE", "0") != "0"
    if _has_stopped(state) or (is_scaled and (folder / "model_final.pth").exists()):
        return 0
    steps = config.get("SOLVER.MAX_ITER", config.get("train.max_iter", ""))
    if not steps.isdigit():
        raise LeftOut("its config does not give the number of iterations")
    return int(steps)


def _last_scores(curves: Curves, end: int) -> dict[str, float]:
    last = {name: curve[max(curve)] for name, curve in curves.items() if max(curve) >= end}
    known = {name: value for name, value in last.items() if known_mode(name) == "max"}
    if known:
        return known
    of_training = {
        name for name, curve in curves.items() if curve.keys() == curves["total_loss"].keys()
    }
    return {
        name: value
        for name, value in last.items()
        if name not in of_training and not _NO_SCORE.search(name) and known_mode(name) is None
    }


class _InertLoader(yaml.SafeLoader):
    """Reads a Python object as the plain data that describes it."""

    def construct_plain(self, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value or tag


_InertLoader.add_multi_constructor("tag:yaml.org,2002:python/", _InertLoader.construct_plain)


def _dumped_config(path: Path) -> dict[str, str]:
    try:
        config = yaml.load(read_bytes(path, MAX_YAML_BYTES, "a config"), _InertLoader)
    except InputError:
        raise LeftOut(f"it has no {path.name} that can be read") from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = getattr(error, "problem", None) or describe(error)
        raise LeftOut(f"its {path.name} is not valid YAML ({brief(cause, 150)})") from None
    if not isinstance(config, dict):
        raise LeftOut(f"its {path.name} holds no settings")
    texts = flat_text(config)
    return {key: _QUOTED_NUMBER.sub(r"\1", text) for key, text in texts.items()}
