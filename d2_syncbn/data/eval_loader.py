"""The test loader, which can give every rank the same number of forwards."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetFromList, get_detection_dataset_dicts
from torch.utils.data import Dataset

from ..config import editable_copy
from ..core.comm.collectives import all_gather_objects, failing_together, get_rank, get_world_size
from .catalog import Datasets
from .mappers import build_test_mapper
from .spec import without_part
from .workers import ShieldedLoader, map_record

PADDING_KEY = "is_padding"


class _Samples(Dataset[Any]):
    def __init__(self, records: Any, mapper: Callable[[Any], Any] | None) -> None:
        self.records = records
        self.mapper = mapper

    def __getitem__(self, index: int) -> Any:
        return map_record(self.mapper, self.records[index])


class _Padded:
    """A loader that is filled up to ``length`` with its last batch, or if empty with ``spare``."""

    def __init__(self, loader: Any, length: int, spare: list[Any]) -> None:
        self._loader = loader
        self._length = length
        self._spare = spare

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[Any]]:
        batch = self._spare
        for batch in self._loader:
            yield batch
        for _ in range(self._length - len(self._loader)):
            yield [{**sample, PADDING_KEY: True} for sample in batch]


def pad_evenly(loader: Any) -> Iterable[list[Any]]:
    """Give any test loader as many batches as the longest rank's. Every rank must call this."""
    lengths = all_gather_objects(len(loader))
    spare: list[Any] = []
    if min(lengths) == 0 < max(lengths):  # a rank without images borrows a batch
        lender = lengths.index(max(lengths))
        with failing_together():
            spare = next(iter(loader)) if get_rank() == lender else []
        spare = all_gather_objects(spare)[lender]
    return loader if len(loader) == max(lengths) else _Padded(loader, max(lengths), spare)


def test_dicts(cfg: CfgNode, dataset_name: str) -> Any:
    part = Datasets.of(cfg).register(dataset_name, "test")
    proposals = None
    if cfg.MODEL.LOAD_PROPOSALS:
        files = dict(zip(map(without_part, cfg.DATASETS.TEST), cfg.DATASETS.PROPOSAL_FILES_TEST))
        proposals = [files[without_part(dataset_name)]]
    return get_detection_dataset_dicts([part], False, proposal_files=proposals)


def _from_config(cfg: CfgNode, dataset_name: str, *, mapper: Any = None) -> dict[str, Any]:
    return {
        "dataset": test_dicts(cfg, dataset_name),
        "mapper": mapper or build_test_mapper(cfg),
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
            Every rank must then make this call.
    """
    if isinstance(dataset, list):
        dataset = DatasetFromList(dataset, copy=False)
    indices = range(get_rank(), len(dataset), get_world_size())
    loader = ShieldedLoader(
        _Samples(dataset, mapper), sampler=indices, collate_fn=list, num_workers=num_workers
    )
    return pad_evenly(loader) if pad else loader
