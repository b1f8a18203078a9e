"""The demo's first part: detectron2's PreciseBN hook and ours, on the same weights and batches."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, DatasetMapper
from detectron2.engine import HookBase, hooks
from detectron2.evaluation import inference_context
from detectron2.utils.events import EventWriter
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

from ...core.batch_norm.kinds import live_bn_layers, running_stats, unwrap
from ...core.batch_norm.moments import distance
from ...core.comm.collectives import all_gather_objects, get_rank, get_world_size
from ...core.precise_bn.audit import audit_bn
from ...core.sampling.seeds import seeded_rng
from ...data.precise_bn_data import precise_bn_config
from ...engine.trainer import SyncBNTrainer
from ...precise_bn_hook import DistributedPreciseBN
from ..logs import CommandLog
from ..plot import plot_layers

HOOKS = {"detectron2's": hooks.PreciseBN, "ours": DistributedPreciseBN}


class QuietTrainer(SyncBNTrainer):
    """Trains only. It writes no metrics, and evaluates nothing."""

    def build_writers(self) -> list[EventWriter]:
        return []

    def build_hooks(self) -> list[HookBase]:
        return [hook for hook in super().build_hooks() if not isinstance(hook, hooks.EvalHook)]


class _ProgressBar(HookBase):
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
    if get_rank() == 0:
        trainer.register_hooks([_ProgressBar()])
    trainer.train()
    loader = trainer.build_train_loader(precise_bn_config(trainer.cfg))
    batches = list(itertools.islice(loader, cfg.TEST.PRECISE_BN.NUM_ITER))
    return {name: _measure(trainer, hook, batches) for name, hook in HOOKS.items()}


def _measure(trainer: SyncBNTrainer, hook: type, batches: list[Any]) -> Measurement:
    cfg = trainer.cfg
    model = unwrap(trainer.model)
    reference = InputReference(model)
    with seeded_rng(get_rank()), reference.watching():
        hook(0, model, batches, len(batches)).update_stats()
    spread = audit_bn(model).spread
    errors = reference.errors()

    [name] = cfg.DATASETS.TEST
    inputs = []
    outputs = []
    with inference_context(model), torch.no_grad():
        for sample in map(DatasetMapper(cfg, False), DatasetCatalog.get(name)):
            inputs.append({"image_id": sample["image_id"]})
            outputs += model([sample])
    evaluator = trainer.build_evaluator(cfg, name)
    scores = []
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
    CommandLog(console=False).write_to(cfg.OUTPUT_DIR)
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


class InputReference:
    """The statistics of all that reaches a model's BN layers, on all ranks, while it watches."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._sums: dict[str, Tensor] = {}  # of the 0th, 1st and 2nd powers

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, layer in live_bn_layers(self._model).items():
                stack.callback(layer.register_forward_pre_hook(partial(self._add, name)).remove)
            yield

    def _add(self, name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        x = args[0].detach().transpose(0, 1).flatten(1).double()
        sums = torch.stack([x.new_full((len(x),), x.shape[1]), x.sum(1), x.square().sum(1)])
        self._sums[name] = sums.cpu() + self._sums.get(name, 0)

    def errors(self) -> dict[str, tuple[float, float]]:
        """Each layer's `distance` from the reference, on the worst rank. All ranks must call."""
        gathered = all_gather_objects(self._sums)
        stats = running_stats(self._model)
        mine = {}
        for name in self._sums:
            count, total, squares = torch.stack([sums[name] for sums in gathered]).sum(0)
            mean = total / count
            variance = squares / count - mean.square()
            own_mean, own_variance = stats[name]
            mine[name] = distance(own_mean.cpu(), own_variance.cpu(), mean, variance)
        ranks = all_gather_objects(mine)
        worst = {}
        for name in mine:
            means, variances = zip(*(errors[name] for errors in ranks))
            worst[name] = max(means), max(variances)
        return worst
