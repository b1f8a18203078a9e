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
    is_profiled: bool = False
    is_profiling: bool = False
    syncs_in_step: bool = False  # whether it waits for other ranks while it holds activations

    def wanted(self) -> float:
        """The bytes to keep free for a rank that runs this workload."""
        if not self.syncs_in_step:
            return MARGIN * self.peak_demand
        still_unseen = self.max_memory_growth if self.is_profiling else 0
        return MARGIN * self.peak_reserved + still_unseen
