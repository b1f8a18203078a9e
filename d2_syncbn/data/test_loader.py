"""The test loader, which can give every rank the same number of forwards."""

from collections.abc import Callable, Iterable
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetFromList, build_detection_test_loader
from torch.utils.data import Dataset

from ..config import editable_copy
from ..core.sampling.sampler import PaddedSampler
from .catalog import prepare_dataset
from .workers import ShieldedLoader, map_record

PADDING_KEY = "is_padding"


class _Samples(Dataset[Any]):
    def __init__(self, records: Any, mapper: Callable[[Any], Any] | None) -> None:
        self.records, self.mapper = records, mapper

    def __getitem__(self, key: tuple[int, bool]) -> Any:
        index, is_padding = key
        sample = map_record(self.mapper, self.records[index])
        return {**sample, PADDING_KEY: True} if is_padding else sample


def _from_config(cfg: CfgNode, dataset_name: str, *, mapper: Any = None) -> dict[str, Any]:
    prepare_dataset(cfg, dataset_name)
    stock = build_detection_test_loader.from_config(cfg, dataset_name, mapper)
    return {
        "dataset": stock["dataset"],
        "mapper": stock["mapper"],
        "num_workers": cfg.DATALOADER.NUM_WORKERS,
        "pad": editable_copy(cfg).SOLVER.PARALLEL == "FSDP",
    }


@configurable(from_config=_from_config)
def build_test_loader(
    dataset: Any, *, mapper: Callable[[Any], Any] | None, num_workers: int = 0, pad: bool = False
) -> Iterable[list[Any]]:
    """Build this rank's share of a test set, one image a batch.

    Call it as ``build_test_loader(cfg, dataset_name)``, or with a data set and a mapper.

    Args:
        pad: repeat images so that all ranks run equally many forwards, as FSDP needs. A repeat
            has ``"is_padding": True``, and our evaluators and trainer leave it out of metrics.
    """
    if isinstance(dataset, list):
        dataset = DatasetFromList(dataset, copy=False)
    sampler = PaddedSampler(range(len(dataset)))
    keys = [(index, sampler.is_padding(position)) for position, index in enumerate(sampler)]
    keys = [key for key in keys if pad or not key[1]]
    return ShieldedLoader(
        _Samples(dataset, mapper), sampler=keys, collate_fn=list, num_workers=num_workers
    )
