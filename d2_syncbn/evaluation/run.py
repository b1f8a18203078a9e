"""Running a model over a test set, with any loader and any evaluator."""

from collections.abc import Iterator
from typing import Any

from detectron2.evaluation import inference_on_dataset, print_csv_format
from torch import nn

from ..core.batch_norm.kinds import is_sharded
from ..core.comm.collectives import all_gather_objects, get_rank
from ..core.errors import InputError
from ..data.test_loader import PADDING_KEY
from .count_once import SkipPadding


class _Padded:
    """A loader whose last batch is repeated, as padding, up to ``length``."""

    def __init__(self, loader: Any, length: int) -> None:
        self._loader, self._length = loader, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[Any]]:
        for batch in self._loader:
            yield batch
        for _ in range(self._length - len(self._loader)):
            yield [{**sample, PADDING_KEY: True} for sample in batch]


def run_evaluation(model: Any, loader: Any, evaluator: Any) -> dict[str, Any]:
    """Every rank must call this. Under FSDP all run equally many forwards."""
    if isinstance(model, nn.Module) and is_sharded(model):
        lengths = all_gather_objects(len(loader))
        if 0 in lengths:
            raise InputError(
                f"Rank {lengths.index(0)} has no test image, and under FSDP every rank needs one. "
                "Use d2_syncbn's build_test_loader with pad=True."
            )
        loader = _Padded(loader, max(lengths))
    results = inference_on_dataset(model, loader, SkipPadding(evaluator))
    if get_rank() == 0:
        print_csv_format(results)
    return results
