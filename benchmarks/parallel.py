"""Run any config for a few steps under several set-ups, and compare the loss curves.

    ./run python -m benchmarks.parallel --config-file FILE --setups 2:DDP,2:FSDP [KEY VALUE ...]

A set-up is RANKS:MODE, such as 4:DDP.
"""

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import hooks
from detectron2.utils.events import EventStorage
from matplotlib.figure import Figure

from d2_syncbn import SyncBNTrainer

from .common import changed, data_folder, interleaved, load_config, on_ranks, show, voc_recipe


class _Trainer(SyncBNTrainer):
    def build_hooks(self) -> list[Any]:
        return [hooks.LRScheduler()]


def _local_mib(tensors: list[Any]) -> float:
    return sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in tensors) / 2**20


def _trainer(cfg: CfgNode, mode: str) -> _Trainer:
    trainer = _Trainer(changed(cfg, "SOLVER.PARALLEL", mode, "SEED", max(cfg.SEED, 0)))
    trainer.checkpointer.logger.disabled = True
    trainer.resume_or_load(resume=False)
    return trainer


def _losses(cfg: CfgNode, mode: str, steps: int) -> list[float]:
    trainer = _trainer(cfg, mode)
    trainer.max_iter = steps
    trainer.train()
    return [value for value, _ in trainer.storage.history("total_loss").values()]


def _costs(cfg: CfgNode) -> list[list[str]]:
    trainers = {mode: _trainer(cfg, mode) for mode in ("DDP", "FSDP")}
    with EventStorage():
        times = interleaved({mode: t.run_step for mode, t in trainers.items()}, rounds=11)
    rows = []
    for mode, trainer in trainers.items():
        entries = trainer.optimizer.state.values()
        state = [value for entry in entries for value in entry.values() if torch.is_tensor(value)]
        memory = f"{_local_mib(list(trainer.model.parameters())):.1f} + {_local_mib(state):.1f}"
        rows.append([mode, f"{times[mode].median:.2f}", times[mode].over(times["DDP"]), memory])
    return rows


def compare(title: str, cfg: CfgNode, setups: list[str], steps: int) -> dict[str, list[float]]:
    """Print a table in which each set-up's losses are compared with the first's."""
    curves = {}
    rows = []
    for setup in setups:
        ranks, _, mode = setup.partition(":")
        with tempfile.TemporaryDirectory() as folder:
            variant = changed(cfg, "OUTPUT_DIR", folder)
            curves[setup] = on_ranks(int(ranks), cfg.MODEL.DEVICE, _losses, variant, mode, steps)
        gaps = [abs(a / b - 1) for a, b in zip(curves[setup], curves[setups[0]])]
        worst = [max(gaps[:n]) for n in (1, 3, steps)]
        rows.append([setup, *(f"{gap:.1e}" if gap else "0" for gap in worst)])
    show(title, ["set-up", "loss gap, step 1", "steps 1-3", f"steps 1-{steps}"], rows)
    return curves


def plot(path: Path, panels: dict[str, dict[str, list[float]]]) -> None:
    figure = Figure(figsize=(5 * len(panels), 6), layout="constrained")
    columns = figure.subplots(2, len(panels), sharex=True, sharey="row", squeeze=False).T
    for (top, bottom), (title, curves) in zip(columns, panels.items()):
        first = next(iter(curves.values()))
        steps = range(1, len(first) + 1)
        for (setup, losses), marker in zip(curves.items(), "os^xv+d*" * 4):
            style = {"marker": marker, "fillstyle": "none", "linewidth": 1}
            top.plot(steps, losses, label=setup, **style)
            bottom.plot(steps, [abs(a / b - 1) for a, b in zip(losses, first)], **style)
        top.set(title=title, ylabel="total loss")
        top.legend(fontsize=9)
        bottom.set_yscale("symlog", linthresh=1e-8)
        bottom.set(xlabel="step", ylabel="relative gap to the first set-up", ylim=(-3e-9, 1))
        bottom.locator_params(axis="x", integer=True)
        bottom.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def run(args: argparse.Namespace) -> None:
    cfg = load_config("demo_R_50_C4_narrow.yaml", ["MODEL.DEVICE", args.device])
    cfg.DATASETS.VOC.ROOT = data_folder(args, "voc-sample/VOC2007")
    cfg.DATASETS.TRAIN = ("trainval",)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 20
    cfg.SOLVER.WARMUP_ITERS = 100  # the recipe's
    setups = ["2:DDP", "2:FSDP", "1:DDP", "4:DDP"]
    panels = {"real ranks": cfg, "4 virtual ranks": changed(cfg, "SOLVER.VIRTUAL_RANKS", 4)}
    curves = {title: compare(title, variant, setups, 12) for title, variant in panels.items()}
    plot(args.output_dir / "parallel.png", curves)
    rows = on_ranks(args.ranks, args.device, _costs, voc_recipe(args, (192, 224, 256), rois=16))
    headers = ["mode", "s a step", "time over DDP", "MiB a rank: parameters + optimizer"]
    show(f"Full-width R50-C4 on {args.ranks} ranks", headers, rows)


def _setups(text: str) -> list[str]:
    for setup in text.split(","):
        if not re.fullmatch(r"[1-9]\d*:(DDP|FSDP)", setup):
            raise argparse.ArgumentTypeError(f"{setup!r} is not like 2:FSDP or 4:DDP")
    return text.split(",")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config-file", required=True)
    parser.add_argument(
        "--setups", type=_setups, default="2:DDP,2:FSDP", help="default: %(default)s"
    )
    parser.add_argument("--steps", type=int, default=5, help="3 or more")
    parser.add_argument("--plot", type=Path, default="parallel.png")
    parser.add_argument("opts", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    cfg = load_config(args.config_file, args.opts)
    title = Path(args.config_file).stem
    plot(args.plot, {title: compare(title, cfg, args.setups, max(args.steps, 3))})


if __name__ == "__main__":
    main()
