"""The demo's first part: detectron2's PreciseBN hook and ours, on the same weights and batches."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, DatasetMapper
from detectron2.engine import HookBase, hooks
from detectron2.evaluation import inference_context
from detectron2.utils.events import EventWriter
from tabulate import tabulate
from tqdm import tqdm

from ...core.batch_norm.kinds import unwrap
from ...core.comm.collectives import all_gather_objects, get_rank, get_world_size
from ...core.precise_bn.audit import audit_bn
from ...core.sampling.seeds import seeded_rng
from ...engine.hooks.precise_bn import DistributedPreciseBN, precise_bn_config
from ...engine.trainer import SyncBNTrainer
from ..logs import RunLog
from ..plot import plot_layers
from .reference import InputReference

HOOKS = {"detectron2's": hooks.PreciseBN, "ours": DistributedPreciseBN}


class QuietTrainer(SyncBNTrainer):
    """Trains only. It writes no metrics, and evaluates nothing."""

    def build_writers(self) -> list[EventWriter]:
        return []

    def build_hooks(self) -> list[HookBase]:
        return [hook for hook in super().build_hooks() if not isinstance(hook, hooks.EvalHook)]


class _Progress(HookBase):
    def before_train(self) -> None:
        self._bar = tqdm(total=self.trainer.max_iter, desc="Training", leave=False, disable=None)

    def after_step(self) -> None:
        self._bar.update()

    def after_train(self) -> None:
        self._bar.close()


@dataclass
class Measurement:
    """What one hook left behind. Only rank 0 has the scores."""

    spread: dict[str, float]  # by layer
    error: dict[str, float]
    differing_images: int
    images: int
    scores: list[dict[str, float]]  # of each rank's own model, on the entire test set


def measure_hooks(cfg: CfgNode) -> dict[str, Measurement]:
    """Train, and run each hook. Training-mode forwards ignore what the hook before has written."""
    trainer = QuietTrainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.register_hooks([_Progress()] if get_rank() == 0 else [])
    trainer.train()
    loader = trainer.build_train_loader(precise_bn_config(trainer.cfg))
    batches = list(itertools.islice(loader, cfg.TEST.PRECISE_BN.NUM_ITER))
    return {name: _measure(trainer, hook, batches) for name, hook in HOOKS.items()}


def _measure(trainer: SyncBNTrainer, hook: type, batches: list[Any]) -> Measurement:
    cfg, model = trainer.cfg, unwrap(trainer.model)
    reference = InputReference(model)
    with seeded_rng(get_rank()), reference.watching():
        hook(0, model, batches, len(batches)).update_stats()
    spread, errors = audit_bn(model).spread, reference.errors()

    [name] = cfg.DATASETS.TEST
    inputs, outputs = [], []
    with inference_context(model), torch.no_grad():
        for sample in map(DatasetMapper(cfg, False), DatasetCatalog.get(name)):
            inputs.append({"image_id": sample["image_id"]})
            outputs += model([sample])
    evaluator, scores = trainer.build_evaluator(cfg, name), []
    for rank in range(get_world_size()):
        evaluator.reset()
        if rank == get_rank():
            evaluator.process(inputs, outputs)
        scores.append((evaluator.evaluate() or {}).get("bbox", {}))
    found = all_gather_objects([tuple(output["instances"].scores.tolist()) for output in outputs])
    return Measurement(
        spread={layer: max(spread.get(layer, (0.0,))) for layer in errors},
        error={layer: max(error) for layer, error in errors.items()},
        differing_images=sum(len(set(by_rank)) > 1 for by_rank in zip(*found)),
        images=len(outputs),
        scores=scores,
    )


def compare_hooks(cfg: CfgNode) -> None:
    RunLog(console=False).write_to(cfg.OUTPUT_DIR)
    measured = measure_hooks(cfg)
    if get_rank() > 0:
        return
    rows = [
        [
            name,
            f"{sum(map(bool, m.spread.values()))} of {len(m.spread)}",
            f"{max(m.error.values()):.1e}",
            f"{m.differing_images} of {m.images}",
            ", ".join(f"{scores['AP']:.2f}" for scores in m.scores),
        ]
        for name, m in measured.items()
    ]
    headers = ["hook", "BN layers that differ", "error", "detections differ on", "each rank's AP"]
    plot = Path(cfg.OUTPUT_DIR) / "layers.png"
    panels = {
        "Spread between ranks": {name: list(m.spread.values()) for name, m in measured.items()},
        "Error against float64": {name: list(m.error.values()) for name, m in measured.items()},
    }
    plot_layers(plot, list(measured["ours"].error), panels)
    print(f"\n{tabulate(rows, headers, 'github', disable_numparse=True)}\n")
    print("Each rank's own model ran on every test image. The error is the worst of all BN means")
    print(f"(in sigmas) and variances (relative), against float64. Each layer's is in {plot}.")
    print(flush=True)
