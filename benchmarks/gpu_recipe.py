"""The VOC recipe on one GPU: a step in several ways, and whether a longer run repeats its bits."""

import itertools
import logging
import math
import os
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


def _leave_free(gib: float) -> torch.Tensor | None:
    """A tensor that makes a large GPU stand for a small one, for as long as it lives."""
    if not torch.cuda.is_available():
        return None
    free, _ = torch.cuda.mem_get_info()
    return torch.empty(int(max(free - gib * GIB, 0)), dtype=torch.uint8, device="cuda")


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
    """Sizes are sums over the processes."""
    count = 2 if tiny else 8
    virtual = ("SOLVER.VIRTUAL_RANKS", count)
    local_bn = ("MODEL.RESNETS.NORM", "BN")
    title, ranks, gib, overrides = {
        "shared": ("virtual ranks on the whole GPU", count, math.inf, virtual),
        "offloaded": ("virtual ranks in 16 GiB, which offload", count, 16, virtual),
        "turns": ("virtual ranks with local BN in 12 GiB", count, 12, virtual + local_bn),
        "accumulated": ("accumulated batches", 1, math.inf, ("SOLVER.IMS_PER_BATCH", 2)),
    }[way]
    with _recipe(tiny) as cfg:
        _ballast = _leave_free(gib)
        arguments = changed(cfg, *overrides), f"A step as {count} {title}", count // ranks
        launch(_measure, 1, args=arguments, device=cfg.MODEL.DEVICE, num_ranks=ranks)


def _repeat(cfg: CfgNode, where: str) -> None:
    logging.disable(logging.INFO)
    trainer = SyncBNTrainer(cfg)
    start = now()
    trainer.train()
    ours = trainer.state_dict()["d2_syncbn"]
    seconds = f"{now() - start:.0f}"
    weights = fingerprint(trainer.model.module.state_dict())
    row = [weights, ours["kernels"], seconds]
    if comm.is_main_process():
        headers = ["fingerprint", "kernels", "s"]
        show(f"{trainer.max_iter} steps {where}", headers, [row])


def repeat(way: str, tiny: bool) -> None:
    """Train two virtual ranks with the recipe's multi-scale loader, under DETERMINISTIC."""
    where, gib = {
        "free": ("on the whole GPU", math.inf),
        "crowded": ("in 6 GiB", 6),
        "capped": ("in 6 GiB, with cuDNN's workspace capped at 256 MiB", 6),
    }[way]
    if way == "capped":
        os.environ["CUDNN_CONV_WSCAP_DBG"] = "256"
    with _recipe(tiny) as cfg:
        cfg.SOLVER.update(MAX_ITER=2 if tiny else 200, STEPS=(), IMS_PER_BATCH=4)
        cfg.SOLVER.update(VIRTUAL_RANKS=2, DETERMINISTIC=True)
        _ballast = _leave_free(gib)
        launch(_repeat, 1, args=(cfg, where), device=cfg.MODEL.DEVICE, num_ranks=2)
