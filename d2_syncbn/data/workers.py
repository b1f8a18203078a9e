"""Loader workers that survive a scheduler's stop signal, and errors that name their image."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..core.errors import InputError, describe

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT}


def map_record(mapper: Callable[[Any], Any] | None, record: Any) -> Any:
    """Apply ``mapper`` to a data set's record. An error in it names the record's image."""
    if mapper is None:
        return record
    name = record.get("file_name") if isinstance(record, Mapping) else None
    try:
        return mapper(record)
    except Exception as error:
        if name is None:
            raise
        if isinstance(error, InputError):
            raise InputError(f"Could not load {name}: {error}") from error
        raise RuntimeError(f"Could not load {name}: {describe(error)}") from error


def _exit_only_for_parent(own_init: Callable[[int], None] | None, worker_id: int) -> None:
    """Make this worker ignore stop signals, except those by which its own rank ends it.

    SLURM signals every process of a job, and a worker's death would fail its rank before it saves.
    """
    parent = os.getppid()

    def wait() -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait(_STOP_SIGNALS, 1.0)
            if received is not None and received.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
    if own_init is not None:
        own_init(worker_id)


@contextmanager
def shielding(loader: DataLoader[Any]) -> Iterator[None]:
    """Make the workers that ``loader`` starts inside this block survive stop signals."""
    if not loader.num_workers or sys.platform != "linux":
        yield
        return
    own_init = loader.worker_init_fn
    loader.worker_init_fn = partial(_exit_only_for_parent, own_init)
    loader.multiprocessing_context = "fork"
    # Workers inherit the mask, so there is no moment at which they are exposed.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        loader.worker_init_fn = own_init


class ShieldedLoader(DataLoader[Any]):
    """A DataLoader that takes nothing from the global generator, and shields its workers."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        super().__init__(dataset, generator=torch.Generator(), **options)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        with shielding(self):
            return super().__iter__()
