"""Running a model over a test set, with any loader and any evaluator."""

from typing import Any

from detectron2.evaluation import inference_on_dataset, print_csv_format
from torch import nn

from ..core.batch_norm.kinds import is_sharded
from ..core.comm.collectives import get_rank
from ..data.test_loader import pad_evenly
from .count_once import SkipPadding


def run_evaluation(model: Any, loader: Any, evaluator: Any) -> dict[str, Any]:
    """Every rank must call this. Under FSDP all run equally many forwards."""
    if isinstance(model, nn.Module) and is_sharded(model):
        loader = pad_evenly(loader)
    results = inference_on_dataset(model, loader, SkipPadding(evaluator))
    if get_rank() == 0:
        print_csv_format(results)
    return results
