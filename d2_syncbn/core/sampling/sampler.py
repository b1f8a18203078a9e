"""Sharding any sampler evenly between ranks."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import Sampler

from ..comm.collectives import get_rank, get_world_size
from ..errors import InputError, check_version
from .draw import check_sampler, draw_chunks, forward_epoch

_STATE_VERSION = 1


class PaddedSampler(Sampler[Any]):
    """This rank's share of a sampler's epoch, padded so that all ranks get full batches.

    All ranks draw the same epoch, which depends only on ``seed`` and `set_epoch`, and item i of it
    goes to rank ``i % num_replicas``. Padding repeats the epoch's first items. No collective is
    run, and no global random generator is changed.

    Args:
        sampler: a sized sampler or a sequence over the whole data set, built alike on all ranks.
        num_replicas, rank: default to those of the default process group.
        seed: the same on all ranks.
        batch_size: the batch size of one rank.
        drop_last: cut the epoch to whole global batches in place of padding it.
    """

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
        self.num_replicas = get_world_size() if num_replicas is None else num_replicas
        self.rank = get_rank() if rank is None else rank
        for name, value in (("num_replicas", self.num_replicas), ("batch_size", batch_size)):
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} is {value!r}. Pass an integer of 1 or more.")
        if not isinstance(self.rank, int) or not 0 <= self.rank < self.num_replicas:
            raise InputError(f"rank is {self.rank!r}. Pass one from 0 to {self.num_replicas - 1}.")
        check_sampler(sampler)
        self.sampler, self.seed = sampler, seed
        self.batch_size, self.drop_last = batch_size, drop_last
        self.epoch = 0
        self._position = 0  # items of this epoch that this rank has been given
        self._resuming = False
        if len(self) == 0:
            raise InputError(
                f"drop_last leaves nothing of {len(sampler)} items, since one global batch takes "
                f"{self.num_replicas * batch_size}. Turn it off or use a smaller batch."
            )

    def __len__(self) -> int:
        batches, rest = divmod(len(self.sampler), self.num_replicas * self.batch_size)
        return (batches + (rest > 0 and not self.drop_last)) * self.batch_size

    def is_padding(self, position: int) -> bool:
        """Whether this rank's item at ``position``, counted from the epoch's start, is a repeat."""
        return position * self.num_replicas + self.rank >= len(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to draw. Naming the epoch of a loaded state keeps its position."""
        if not (self._resuming and epoch == self.epoch):
            self.epoch, self._position, self._resuming = int(epoch), 0, False
        forward_epoch(self.sampler, seed=self.seed, epoch=epoch)

    def __iter__(self) -> Iterator[Any]:
        start = self._position if self._resuming else 0
        self._position, self._resuming = start, False
        share = self._draw_share()
        del share[:start]
        for self._position, item in enumerate(share, start + 1):
            yield item

    def _draw_share(self) -> list[Any]:
        head: list[Any] = []
        share: list[Any] = []
        size = self.num_replicas * max(self.batch_size, 4096)
        for chunk in draw_chunks(self.sampler, seed=self.seed, epoch=self.epoch, size=size):
            head = head or chunk
            share += chunk[self.rank :: self.num_replicas]
        for position in range(len(share), len(self)):
            beyond = position * self.num_replicas + self.rank - len(self.sampler)
            share.append(head[beyond % len(head)])
        del share[len(self) :]
        return share

    def state_dict(self, consumed: int | None = None) -> dict[str, int]:
        """The place to resume from. One rank's state serves all of them.

        Args:
            consumed: how many items of this epoch this rank has trained on. Pass it when a
                DataLoader with workers reads ahead; the default is the number handed out.
        """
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
        position, rest = divmod(state["consumed"], self.num_replicas)
        if rest:
            raise InputError(
                f"The state was saved after {state['consumed']} items, which {self.num_replicas} "
                "ranks cannot share evenly. Resume on the number of ranks that saved it."
            )
        self.seed = state["seed"]
        self.set_epoch(state["epoch"])
        if state["size"] != len(self.sampler):
            raise InputError(
                f"The state was saved over {state['size']} items, and the sampler has "
                f"{len(self.sampler)}. Resume on the same data, or start a new epoch."
            )
        self._position, self._resuming = position, True
