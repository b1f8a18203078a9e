"""The VOC recipe on one GPU: a step in two ways, and whether a longer run repeats its bits."""

import itertools
import logging
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from d2_syncbn import SyncBNTrainer, build_train_loader, launch
from d2_syncbn.cli.demo.shapes import draw_dataset
from d2_syncbn.engine.saving.checkpoint import fingerprint

from .common import changed, load_config, now, show

GIB = 2**30
CAP_GIB = 2.8  # a little over what the tensors of a rank take, so that workspaces run short


@contextmanager
def _recipe(tiny: bool) -> Iterator[CfgNode]:
    """With AMP and RECOMPUTE, from scratch, on drawn images. ``tiny`` is the demo's model."""
    logging.disable(logging.INFO)
    cfg = load_config("demo_R_50_C4_narrow.yaml" if tiny else "pascal_voc_R_50_C4_24k.yaml")
    cfg.MODEL.WEIGHTS = ""
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 3
    cfg.SEED = 0
    cfg.SOLVER.BASE_LR = 1e-3
    cfg.TEST.PRECISE_BN.ENABLED = False
    cfg.SOLVER.AMP.ENABLED = not tiny
    cfg.SOLVER.RECOMPUTE = True
    cfg.DATASETS.TRAIN = ("train",)
    cfg.DATASETS.TEST = ()
    with tempfile.TemporaryDirectory() as folder:
        draw_dataset(Path(folder), {"train": 64})
        cfg.DATASETS.VOC.ROOT = folder
        cfg.OUTPUT_DIR = f"{folder}/run"
        yield cfg


class _Trainer(SyncBNTrainer):
    size = (800, 1200)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        """One decoded batch, again and again."""
        size = (64, 96) if cfg.MODEL.DEVICE == "cpu" else cls.size
        mapper = DatasetMapper(cfg, True, augmentations=[T.Resize(size)])
        cache = []

        def same_image(record: Any) -> Any:
            cache[:] = cache or [mapper(record)]
            return cache[0]

        return build_train_loader(changed(cfg, "DATALOADER.NUM_WORKERS", 0), mapper=same_image)


def _measure(cfg: CfgNode, way: str, passes: int) -> None:
    logging.disable(logging.INFO)
    trainer = _Trainer(cfg)
    times = []
    step = trainer._trainer
    with EventStorage(), trainer.recipe.applied():
        for _ in range(7):
            start = now()
            for batch in itertools.islice(step.data_loader, passes):
                step.backward(step.forward(batch))
            step.update_weights()
            step.optimizer.zero_grad()
            times.append(now() - start)
    syncs = [str(_host_syncs(trainer))] if _on_gpu() and passes == 1 else []
    own = [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()] if _on_gpu() else []
    sums = map(sum, zip(*comm.all_gather([psutil.Process().memory_full_info().pss, *own])))
    in_use = [torch.cuda.mem_get_info()[1] - torch.cuda.mem_get_info()[0]] if _on_gpu() else []
    sizes = [f"{size / GIB:.1f}" for size in (*sums, *in_use)]
    comm.synchronize()
    if comm.is_main_process():
        headers = ["s a step", "host GiB", "GPU GiB allocated", "reserved", "in use on the GPU"]
        headers.append("host syncs of process 0")
        row = [f"{statistics.median(times[2:]):.2f}", *sizes, *syncs]
        show(way, headers[: len(row)], [row])


def _host_syncs(trainer: SyncBNTrainer) -> int:
    """Those of one step. In its debugging mode, torch warns of each."""
    with EventStorage(), trainer.recipe.applied(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        trainer._trainer.run_step()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def _on_gpu() -> bool:
    return torch.cuda.is_initialized()


def time_step(way: str, tiny: bool) -> None:
    """``way`` is "shared" or "accumulated". Sizes are sums over the processes."""
    count = 2 if tiny else 8
    virtual = ("SOLVER.VIRTUAL_RANKS", count)
    title, ranks, passes, overrides = {
        "shared": ("virtual ranks", count, 1, virtual),
        "accumulated": ("accumulated batches", 1, count, ("SOLVER.IMS_PER_BATCH", 2)),
    }[way]
    with _recipe(tiny) as cfg:
        arguments = changed(cfg, *overrides), f"A step as {count} {title}", passes
        launch(_measure, 1, args=arguments, device=cfg.MODEL.DEVICE, num_ranks=ranks)


def _repeat(cfg: CfgNode, capped: bool) -> None:
    logging.disable(logging.INFO)
    if capped and _on_gpu():
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(CAP_GIB * GIB / total, 1.0))
    trainer = SyncBNTrainer(cfg)
    start = now()
    trainer.train()
    ours = trainer.state_dict()["d2_syncbn"]
    seconds = f"{now() - start:.0f}"
    weights = fingerprint(trainer.model.module.state_dict())
    row = [weights, ours["kernels"], ours["memory_retries"], seconds]
    cap = f", with each rank's memory capped at {CAP_GIB} GiB" if capped else ""
    if comm.is_main_process():
        headers = ["fingerprint", "kernels", "allocations that failed", "s"]
        show(f"{trainer.max_iter} steps{cap}", headers, [row])


def repeat(capped: bool, tiny: bool) -> None:
    """Train two virtual ranks with the recipe's multi-scale loader, under DETERMINISTIC."""
    with _recipe(tiny) as cfg:
        cfg.SOLVER.update(MAX_ITER=2 if tiny else 200, STEPS=(), IMS_PER_BATCH=4)
        cfg.SOLVER.update(VIRTUAL_RANKS=2, DETERMINISTIC=True)
        launch(_repeat, 1, args=(cfg, capped), device=cfg.MODEL.DEVICE, num_ranks=2)
