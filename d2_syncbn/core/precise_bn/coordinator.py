"""Keeping the ranks of a PreciseBN pass in step, whatever the lengths of their loaders."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch.distributed import ProcessGroup

from ..comm import collectives as comm
from ..errors import InputError, format_list
from .recorder import Recorder

_NO_BATCH = object()


@dataclass
class PassCoordinator:
    """The ranks that share a pass."""

    group: ProcessGroup | None
    synced: bool

    def gather(self, value: Any) -> list[Any]:
        return comm.all_gather_objects(value, self.group) if self.synced else [value]

    def check_same_layers(self, recorder: Recorder) -> None:
        layouts = self.gather(
            [(name, len(s.mean)) for name, s in recorder.statistics.by_name.items()]
        )
        other = comm.first_disagreement(layouts)
        if other is not None:
            names = sorted({name for name, _ in set(layouts[0]) ^ set(layouts[other])})
            raise InputError(
                f"Ranks 0 and {other} do not have the same BN layers in training mode: "
                f"{format_list(names)}. Pass the same model, in the same mode, on every rank."
            )

    def failing_together(self) -> AbstractContextManager[None]:
        return comm.failing_together(self.group) if self.synced else nullcontext()

    def _check_in(self, has_data: bool, error: Exception | None) -> list[int]:
        """Tell which ranks still have data, or raise on all if one of them failed."""
        if self.synced:
            return comm.checked_barrier(
                "a PreciseBN pass", flag=has_data, error=error, group=self.group
            )
        if error is not None:
            raise error
        return [has_data]

    def run_batches(
        self,
        batches: Iterator[Any],
        run: Callable[[Any, bool], None],
        *,
        collective: bool,
    ) -> None:
        """Call ``run(batch, has_weight)`` for each batch, until all ranks have run out.

        Before each batch the ranks exchange flags that say who has failed and who has data left.

        If the forward is ``collective``, a rank without a batch borrows one, with no weight. An
        error inside such a forward is raised at once and on its own rank only, because the others
        are waiting in a collective of that forward.
        """
        error: Exception | None = None
        while True:
            batch = _NO_BATCH
            try:
                if error is None:
                    batch = next(batches, _NO_BATCH)
            except Exception as failure:
                error = failure
            has_weight = batch is not _NO_BATCH
            active = self._check_in(has_weight, error)
            if not any(active):
                return
            if collective and not all(active):
                batch = self._lend(batch, lender=active.index(True))
            try:
                if batch is not _NO_BATCH:
                    run(batch, has_weight)
            except Exception as failure:
                if collective:
                    raise
                error = failure

    def _lend(self, batch: Any, lender: int) -> Any:
        """This rank's batch, or if it has none a copy of the lender's."""
        with comm.failing_together(self.group):
            lent = comm.to_bytes(batch) if comm.get_rank(self.group) == lender else b""
        lent = comm.broadcast_object(lent, lender, self.group)
        return comm.from_bytes(lent, keep_cuda=True) if batch is _NO_BATCH else batch
