"""Sharding any sampler evenly between ranks."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DistributedSampler

from ..comm.collectives import get_rank, get_world_size, is_distributed
from ..errors import InputError, check_version
from .agreement import Agreement
from .draw import check_sampler, draw_chunks, draw_permutation, forward_epoch

_STATE_VERSION = 1


class PaddedSampler(DistributedSampler[Any]):
    """This rank's share of a sampler's epoch, padded so that all ranks get full batches.

    All ranks draw the same epoch, which depends only on ``seed`` and `set_epoch`, and item i of it
    goes to rank ``i % num_replicas``. Padding repeats the epoch's first items. No collective is
    run, and no global random generator is changed. This is a ``DistributedSampler``, so Lightning
    does not shard it again.

    Args:
        sampler: a sized sampler or a sequence over the entire data set, built alike on all ranks.
        num_replicas, rank: default to those of the default process group, also when that is only
            initialised later, as in Lightning's ``fit``.
        seed: the same on all ranks.
        batch_size: the batch size of one rank.
        drop_last: cut the epoch to full global batches instead of padding it.
    """

    # These defaults serve the samplers that were pickled without them.
    _awaits_group = False
    _agreement: Agreement | None = None
    _named_epoch: int | None = None  # the script's, while a loader is finishing a saved one
    _epoch_before_load = 0

    def __init__(
        self,
        sampler: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        seed: int = 0,
        batch_size: int = 1,
        drop_last: bool = False,
    ) -> None:
        # The base class's constructor would only set attributes that assume a fixed length.
        if not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"batch_size is {batch_size!r}. Pass an integer of 1 or more.")
        check_sampler(sampler)
        self.sampler = sampler
        self.seed = seed
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.epoch = 0
        self._position = 0  # items of this epoch that this rank has been given
        self._resuming = False
        self._agreement = Agreement(sampler)
        self._set_rank(num_replicas, rank)
        self._awaits_group = num_replicas is None and rank is None and not is_distributed()

    def _set_rank(self, num_replicas: int | None, rank: int | None) -> None:
        self.num_replicas = get_world_size() if num_replicas is None else num_replicas
        self.rank = get_rank() if rank is None else rank
        if not isinstance(self.num_replicas, int) or self.num_replicas < 1:
            raise InputError(f"num_replicas is {num_replicas!r}. Pass an integer of 1 or more.")
        if not isinstance(self.rank, int) or not 0 <= self.rank < self.num_replicas:
            raise InputError(f"rank is {self.rank!r}. Pass one from 0 to {self.num_replicas - 1}.")
        if len(self) == 0:
            raise InputError(
                f"drop_last leaves nothing of {len(self.sampler)} items, since one global batch "
                f"takes {self.num_replicas * self.batch_size}. Turn it off or use a smaller batch."
            )

    def _follow_group(self) -> None:
        """Take this rank's place in a process group that did not exist at construction."""
        if self._awaits_group and is_distributed():
            self._awaits_group = False
            loaded = self.state_dict() if self._resuming else None
            self._set_rank(None, None)
            if loaded is not None:
                self.load_state_dict(loaded)

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self) * self.num_replicas

    def __len__(self) -> int:
        self._follow_group()
        batches, rest = divmod(len(self.sampler), self.num_replicas * self.batch_size)
        if rest and not self.drop_last:
            batches += 1
        return batches * self.batch_size

    def is_padding(self, position: int) -> bool:
        """Whether this rank's item at ``position``, counted from the epoch's start, is a repeat."""
        self._follow_group()
        return position * self.num_replicas + self.rank >= len(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to draw. Naming the epoch of a loaded state keeps its position."""
        self._named_epoch = None
        if not (self._resuming and epoch == self.epoch):
            self.epoch = int(epoch)
            self._position = 0
            self._resuming = False
        forward_epoch(self.sampler, seed=self.seed, epoch=epoch)

    def __iter__(self) -> Iterator[Any]:
        if self._named_epoch is not None:
            self.set_epoch(self._named_epoch)
        if not self._resuming:
            self._position = 0
        return _EpochIterator(self)

    def _start_epoch(self) -> Iterator[tuple[int, Any]]:
        """The items that are left, each with the position after it."""
        self._follow_group()
        start = self._position if self._resuming else 0
        self._position = start
        self._resuming = False
        share = self._draw_share()
        del share[:start]
        return enumerate(share, start + 1)

    def _draw_share(self) -> list[Any]:
        head: list[Any] = []
        share: list[Any] = []
        size = self.num_replicas * max(self.batch_size, 4096)
        drawn = 0
        order = draw_permutation(self.sampler, seed=self.seed, epoch=self.epoch)
        if order is not None:
            head = order[:size].tolist()
            drawn = len(order)
            share = order[self.rank :: self.num_replicas].tolist()
        else:
            for chunk in draw_chunks(self.sampler, seed=self.seed, epoch=self.epoch, size=size):
                head = head or chunk
                drawn += len(chunk)
                share += chunk[self.rank :: self.num_replicas]
        if drawn != len(self.sampler):
            raise InputError(
                f"{type(self.sampler).__name__} has len() {len(self.sampler)}, but epoch "
                f"{self.epoch} has {drawn} items. Let its length change only through attributes "
                "that its set_epoch assigns, and call the PaddedSampler's set_epoch first."
            )
        is_of_world = (self.num_replicas, self.rank) == (get_world_size(), get_rank())
        if self._agreement is not None and is_of_world:
            self._agreement.check(head, self.seed, self.epoch)
        for position in range(len(share), len(self)):
            beyond = position * self.num_replicas + self.rank - len(self.sampler)
            share.append(head[beyond % len(head)])
        del share[len(self) :]
        return share

    def state_dict(self, consumed: int | None = None) -> dict[str, int]:
        """The position to resume from. One rank's state serves all of them.

        Args:
            consumed: how many items of this epoch this rank has trained on. Pass it when a
                DataLoader with workers reads ahead; the default is the number handed out.
        """
        self._follow_group()
        position = self._position if consumed is None else consumed
        return {
            "version": _STATE_VERSION,
            "seed": self.seed,
            "epoch": self.epoch,
            "size": len(self.sampler),
            "consumed": position * self.num_replicas,
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next iteration yield the rest of the saved epoch."""
        check_version(state, _STATE_VERSION, "a PaddedSampler")
        self._follow_group()
        position, rest = divmod(state["consumed"], self.num_replicas)
        if rest:
            raise InputError(
                f"The state was saved after {state['consumed']} items, which {self.num_replicas} "
                "ranks cannot share evenly. Resume on the number of ranks that saved it."
            )
        self.seed = state["seed"]
        self._epoch_before_load = self.epoch
        self.set_epoch(state["epoch"])
        if state["size"] != len(self.sampler):
            raise InputError(
                f"The state was saved over {state['size']} items, and the sampler has "
                f"{len(self.sampler)}. Resume on the same data, or start a new epoch."
            )
        self._position = position
        self._resuming = True


class _EpochIterator:
    """It draws at its first item, since loaders make iterators that they never use.

    torchdata's ``StatefulDataLoader`` loads a saved state only after the script's ``set_epoch``:
    first into the sampler, and then into one new iterator. That one finishes the saved epoch, and
    the next has the epoch that the script has named.
    """

    def __init__(self, sampler: PaddedSampler) -> None:
        self._sampler = sampler
        self._items: Iterator[tuple[int, Any]] | None = None

    def __iter__(self) -> "_EpochIterator":
        return self

    def __next__(self) -> Any:
        if self._items is None:
            self._items = self._sampler._start_epoch()
        self._sampler._position, item = next(self._items)
        return item

    def state_dict(self) -> dict[str, int]:
        return {}  # the sampler's says all

    def load_state_dict(self, state: object) -> None:
        self._items = self._sampler._start_epoch()
        self._sampler._named_epoch = self._sampler._epoch_before_load
