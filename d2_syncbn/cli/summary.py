"""What a training run prints at its start and its end, and its plot of loss and AP."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..compat import get_logger
from ..core.batch_norm.kinds import is_synced, live_bn_layers, unwrap
from ..core.comm.collectives import get_world_size
from ..core.errors import format_list
from ..core.origin import own_type
from ..engine.hooks.best import BEST
from ..engine.saving.folder import METRICS, read_rows
from ..engine.trainer import SyncBNTrainer
from ..evaluation.precision_recall import CURVES
from ..recipe.metrics import known_mode

logger = get_logger(__name__)

PLOT = "training.png"
# The totals of detectron2's evaluators, also when a data set's name comes before the task.
HEADLINE = re.compile(r"(^|/)(bbox|segm|keypoints)/AP(50|75)?$|/(mIoU|PQ)$|^val/total_loss$")

Curves = dict[str, dict[int, float]]


def log_overview(trainer: SyncBNTrainer) -> None:
    model = unwrap(trainer.model)
    settings = trainer.settings
    layers = live_bn_layers(model).values()
    millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    logger.info(
        f"Model: {own_type(model).__name__}, {millions:.1f}M parameters, {len(layers)} trained BN "
        f"layers, {sum(map(is_synced, layers))} of them synced."
    )
    classes = trainer.recipe.class_names("train")
    if classes:
        logger.info(f"Classes: {format_list(classes, 8)}.")
    logger.info(
        f"Ranks: {get_world_size()} on {settings.device}. Seed: {trainer.seed}. "
        f"Iterations: {trainer.max_iter}. The full log is in {settings.output_dir}."
    )


def read_curves(path: Path) -> Curves:
    """Each metric by the number of steps that came before it."""
    curves: Curves = defaultdict(dict)
    rows: list[dict[str, Any]] = []
    for row in read_rows(path):
        # detectron2 appends to the file when a run starts again or goes back to a checkpoint.
        while rows and "total_loss" in row and rows[-1]["iteration"] >= row["iteration"]:
            rows.pop()
        rows.append(row)
    for row in rows:
        steps = row.pop("iteration")
        # The last evaluation has a row of its own, with the number of an iteration that never ran.
        if "total_loss" in row:
            steps += 1
        for name, value in row.items():
            curves[name][steps] = value
    return {name: dict(sorted(curve.items())) for name, curve in curves.items()}


def log_summary(trainer: SyncBNTrainer) -> None:
    """Only rank 0 calls this. It covers the entire run, also the part before a resume."""
    settings = trainer.settings
    folder = Path(trainer.settings.output_dir)
    curves = read_curves(folder / METRICS)
    if not curves:
        return
    shown = [name for name in curves if HEADLINE.search(name) or name == settings.best_metric]
    lines = [f"Finished {trainer.max_iter} iterations."]
    for name in shown:
        curve = curves[name]
        mode = settings.mode_of_best() if name == settings.best_metric else known_mode(name)
        best = _best_step(curve, mode)
        lines.append(f"{name}: last {_last(curve):.2f}, best {curve[best]:.2f} at step {best}")
    for name, curve in curves.items():
        if name.endswith("overlap/images_trained_on"):
            lines.append(f"{name}: {_last(curve):.0f}, so the scores are too high")
    for path in sorted(folder.glob(f"inference/**/{CURVES}.json")):
        f1 = json.loads(path.read_bytes())
        lines.append(
            f"Best F1: {f1['f1']:.1f}, with predict --threshold {f1['threshold']:.2f}; see "
            f"{path.with_suffix('.png')}"
        )
    audit = curves.get("bn_audit/differing_layers")
    if audit:
        lines.append(f"BN layers that differ between ranks: {_last(audit):.0f}")
    for title, name in (("Best", BEST), ("Last", f"{settings.checkpoint_prefix}_final")):
        if trainer.checkpointer.exists(name):
            lines.append(f"{title} checkpoint: {trainer.checkpointer.path_of(name)}")
    losses = {name: curves[name] for name in ("total_loss", "val/total_loss") if name in curves}
    scores = {name: curves[name] for name in shown if name not in losses}
    _plot(folder / PLOT, {"Loss": losses, "Evaluation": scores})
    logger.info("\n  ".join([*lines, f"Plot: {folder / PLOT}"]))


def _best_step(curve: dict[int, float], mode: str | None) -> int:
    def merit(steps: int) -> float:
        value = curve[steps]
        if math.isnan(value):
            return -math.inf
        return -value if mode == "min" else value

    return max(curve, key=merit)


def _last(curve: dict[int, float]) -> float:
    return curve[max(curve)]


def _plot(path: Path, panels: dict[str, Curves]) -> None:
    panels = {title: curves for title, curves in panels.items() if curves}
    figure = Figure(figsize=(8, 2.8 * len(panels)), layout="constrained")
    all_axes: Any = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, curves) in zip(all_axes, panels.items()):
        lines = []
        for curve in curves.values():
            marker = "o" if len(curve) < 50 else ""
            lines += axes.plot(list(curve), list(curve.values()), marker=marker)
        for text in axes.legend(lines, list(curves)).get_texts():
            text.set_parse_math(False)  # a data set's name may hold dollar signs
        axes.set_title(title, loc="left", fontsize=11)
        axes.grid(alpha=0.3)
    all_axes[-1].set_xlabel("iteration")
    all_axes[-1].set_xlim(left=0)
    figure.savefig(path, dpi=110)
