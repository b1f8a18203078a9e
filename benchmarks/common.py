"""What the benchmarks share."""

import argparse
import ctypes
import itertools
import logging
import pickle
import re
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from d2_syncbn import build_train_loader, launch
from d2_syncbn.cli import main as command
from d2_syncbn.compat import silence_iopath
from d2_syncbn.recipe.files import load_recipe

from .report import Timing
from .report import show as show

silence_iopath()

DOWNLOADS = Path(__file__).parents[1] / ".bench"


def pretrained(name: str) -> str:
    path = DOWNLOADS / f"{name}.pth"
    if not path.exists() and command(["convert-weights", f"timm/{name}", str(path)]):
        sys.exit(1)
    return str(path)


def data_folder(args: argparse.Namespace, name: str) -> str:
    if not (args.data / name).is_dir():
        raise NotADirectoryError(f"{args.data / name} does not exist; see --data.")
    return str(args.data / name)


def _keep_result(function: Callable[..., Any], arguments: tuple[Any, ...], path: Path) -> None:
    logging.disable(logging.INFO)  # the trainer would bury the tables
    result = function(*arguments)
    if comm.is_main_process():
        path.write_bytes(pickle.dumps(result))


def on_ranks(
    ranks: int, device: str, function: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    """Rank 0's result. ``options`` are those of `launch`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result")
        launch(_keep_result, ranks, args=(function, arguments, path), device=device, **options)
        return pickle.loads(path.read_bytes())


def now() -> float:
    """The time once all ranks and their devices are idle."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    comm.synchronize()
    return time.perf_counter()


def interleaved(
    contenders: Mapping[str, Callable[[], object]], rounds: int, *, warm_up: bool = True
) -> dict[str, Timing]:
    """Contenders take turns, so a noisy machine slows all. One more round may warm them up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, work in contenders.items():
            start = now()
            work()
            times[name].append(now() - start)
    return {name: Timing(values[-rounds:]) for name, values in times.items()}


def peak_mib(work: Callable[[], object], device: str) -> float:
    """Above the level before ``work``. On the CPU this is resident memory, and needs Linux."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    def high_water() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    work()
    return high_water() - before


def voc_recipe(args: argparse.Namespace, short_sides: tuple[int, ...], rois: int) -> CfgNode:
    """The full-width R50-C4 recipe on the VOC sample, with images and ROIs that a CPU can take."""
    cfg = load_config("pascal_voc_R_50_C4_24k_moco.yaml", [])
    cfg.DATASETS.VOC.ROOT = data_folder(args, "voc-sample/VOC2007")
    cfg.DATASETS.TRAIN = ("trainval",)
    cfg.DATASETS.TEST = ()
    cfg.MODEL.WEIGHTS = pretrained("resnet50.a1_in1k")
    cfg.MODEL.DEVICE = args.device
    cfg.INPUT.MIN_SIZE_TRAIN = short_sides
    cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE = rois
    cfg.SOLVER.IMS_PER_BATCH = 2 * args.ranks
    cfg.DATALOADER.NUM_WORKERS = 0
    cfg.SEED = 0
    cfg.OUTPUT_DIR = str(args.output_dir / "scratch")
    return cfg


def changed(cfg: CfgNode, *overrides: Any) -> CfgNode:
    cfg = cfg.clone()
    cfg.merge_from_list(list(overrides))
    return cfg


def detector(cfg: CfgNode) -> torch.nn.Module:
    from detectron2.checkpoint import DetectionCheckpointer

    from d2_syncbn.modeling.build import build_model

    torch.manual_seed(0)
    model = build_model(cfg)
    checkpointer = DetectionCheckpointer(model)
    checkpointer.logger.disabled = True  # that the heads are not pretrained is no news
    checkpointer.load(cfg.MODEL.WEIGHTS)
    return model


def first_batches(cfg: CfgNode, count: int) -> list[Any]:
    return list(itertools.islice(build_train_loader(cfg), count))


def load_config(name, overrides=()):
    return load_recipe(name, overrides).cfg
