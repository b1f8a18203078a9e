"""What a rank has measured of its own use of a GPU."""

from dataclasses import dataclass

MARGIN = 1.1  # on what has been seen, since the next images may be larger


@dataclass
class Workload:
    """The measured memory use of training, PreciseBN or evaluation. Sizes are in bytes."""

    peak_demand: float = 0  # the most that it has taken, with what was offloaded
    peak_reserved: float = 0  # the most that it has taken of the card
    max_memory_growth: float = 0  # the most that it has grown between two readings of the allocator
    profiled_demand: float = 0  # the peak demand when profiling last ended
    largest_input: int = 0  # in values
    has_larger_input: bool = False  # whether the running pass has raised largest_input
    is_profiled: bool = False
    is_profiling: bool = False
    syncs_in_step: bool = False  # whether it waits for other ranks while it holds activations

    def may_grow(self) -> bool:
        """Whether the running pass may need more than any before it."""
        return self.is_profiling or self.has_larger_input

    def wanted(self) -> float:
        """The bytes to keep free for a rank that runs this workload.

        A pass that may grow needs room for one more layer, since the other ranks can free memory
        only between its layers.
        """
        peak = self.peak_reserved if self.syncs_in_step else self.peak_demand
        next_layer = self.max_memory_growth if self.may_grow() else 0
        return MARGIN * peak + next_layer
