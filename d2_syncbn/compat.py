"""Every difference between the supported stacks. They share a version, so features are detected."""

import ctypes
import inspect
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.evaluation import COCOEvaluator
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr
from torch.distributed import ProcessGroup

from .core.comm.collectives import is_distributed, world_state
from .core.comm.groups import ranks_by_machine
from .core.errors import InputError

# Names that detectron2's own loader takes for DATALOADER.SAMPLER_TRAIN.
STOCK_SAMPLERS = ("TrainingSampler", "RepeatFactorTrainingSampler", "RandomSubsetTrainingSampler")
_MAIN_SAMPLERS = ("WeightedTrainingSampler", "WeightedCategoryTrainingSampler")


def get_logger(module: str) -> logging.Logger:
    """A child of detectron2's logger, so that any trainer's log.txt gets our messages."""
    return logging.getLogger(f"detectron2.{module}")


def silence_iopath() -> None:
    """Turn off iopath's telemetry, which in 0.1.9 logs a traceback at the first opened file."""
    for manager in (PathManager, g_pathmgr):
        if hasattr(manager, "set_logging"):
            manager.set_logging(False)


def fix_openmp_thread_count() -> None:
    """Stop OpenMP from using fewer threads on a busy machine, which OpenCV 4.11 allows on import.

    A convolution's backward on the CPU would wait forever for the missing threads.
    """
    set_dynamic = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_dynamic", None)
    if set_dynamic:
        set_dynamic(0)


def stock_sampler_names(cfg: CfgNode) -> tuple[str, ...]:
    return STOCK_SAMPLERS + (_MAIN_SAMPLERS if "TRAIN_REPEAT_FACTOR" in cfg.DATASETS else ())


def repeat_factors(cfg: CfgNode, dataset_dicts: list[dict[str, Any]]) -> torch.Tensor:
    compute = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency
    options = {}
    if "sqrt" in inspect.signature(compute).parameters:
        options["sqrt"] = cfg.DATALOADER.REPEAT_SQRT
    return compute(dataset_dicts, cfg.DATALOADER.REPEAT_THRESHOLD, **options)


def machines() -> list[list[int]]:
    """The ranks of each machine. Every rank must call this.

    They are our launcher's, or else those of detectron2's local groups, or of the host names.
    """
    known = world_state().machines if is_distributed() else None
    if known:
        return known
    local = comm._LOCAL_PROCESS_GROUP if is_distributed() else None
    return ranks_by_machine(
        socket.gethostname() if local is None else tuple(dist.get_process_group_ranks(local))
    )


def set_local_group(group: ProcessGroup | None) -> None:
    """Tell detectron2 which ranks share this machine. Version 0.6 has no function for that."""
    comm._LOCAL_PROCESS_GROUP = group


@contextmanager
def local_group_of(group: ProcessGroup) -> Iterator[None]:
    """Make ``group`` detectron2's local group for a while."""
    before = comm._LOCAL_PROCESS_GROUP
    set_local_group(group)
    try:
        yield
    finally:
        set_local_group(before)


def forget_groups() -> None:
    """Drop detectron2's references to process groups. Neither 0.6 nor main has a way to."""
    set_local_group(None)
    comm._get_global_gloo_group.cache_clear()


def registered_hooks(trainer: Any) -> list[Any]:
    return trainer._hooks


def restart_loader(step: Any) -> None:
    """Give a ``SimpleTrainer`` a new iterator over its loader."""
    name = "_data_loader_iter_obj" if "_data_loader_iter_obj" in vars(step) else "_data_loader_iter"
    setattr(step, name, iter(step.data_loader))


def records_of(mapped: Any) -> Any:
    """The data set under a ``MapDataset``."""
    return mapped._dataset


def period_of(hook: object, default: int = 0) -> int:
    """The period of a PreciseBN, evaluation or writing hook, which detectron2 keeps private."""
    return getattr(hook, "_period", default)


def write_now(hook: Any) -> None:
    """Make a ``PeriodicWriter`` write outside its period."""
    for writer in hook._writers:
        writer.write()


def score_proposals(predictions: list[Any], index: Any, output_dir: str | None) -> dict[str, Any]:
    """The recalls and the file of ``COCOEvaluator``. Without an ``index`` there are no recalls."""
    evaluator = SimpleNamespace(_coco_api=index, _do_evaluation=index is not None, _results={})
    vars(evaluator).update(_output_dir=output_dir, _logger=get_logger(__name__))
    COCOEvaluator._eval_box_proposals(evaluator, predictions)
    return evaluator._results


def names_torch_allows() -> set[str]:
    """What ``torch.load(weights_only=True)`` takes, also through ``add_safe_globals``."""
    from torch import _weights_only_unpickler as unpickler

    return {*unpickler._get_allowed_globals(), *unpickler._get_user_allowed_globals()}


def loading_options(checkpointer: Any) -> dict[str, bool]:
    """What the query of a checkpoint's path asks for. Only detectron2's main takes one."""
    query = getattr(getattr(checkpointer, "_parsed_url_during_load", None), "query", "")
    if query not in ("", "matching_heuristics=True", "matching_heuristics=False"):
        raise ValueError(f"Unsupported query: {query}")
    return {"matching_heuristics": True} if query.endswith("True") else {}


def fully_shard() -> Callable[..., Any]:
    """torch's ``fully_shard``. Version 2.6 has it, but cannot load a checkpoint in our way."""
    from torch.distributed import fsdp

    usable = hasattr(fsdp, "fully_shard")
    if usable:
        from torch.distributed.tensor import distribute_tensor

        usable = "src_data_rank" in inspect.signature(distribute_tensor).parameters
    if not usable:
        raise InputError(
            f"SOLVER.PARALLEL is FSDP, which needs torch 2.7 or newer, and this is torch "
            f"{torch.__version__}. Upgrade torch (2.10 is tested) or use DDP."
        )
    return fsdp.fully_shard
