"""One row of the table."""

import gc
from collections.abc import Callable

from ..common import interleaved, peak_mib

Work = Callable[[], object]


def compare(
    work: str, peer: str, ours: Work, theirs: Work, *, rounds: int = 3, memory: bool = False
) -> list[str]:
    peaks = [f"{peak_mib(each, 'cpu'):.0f}" for each in (ours, theirs) if memory]
    gc.collect()
    times = interleaved({"ours": ours, "peer": theirs}, rounds, warm_up=not memory)
    seconds = " / ".join(f"{timing.median:.3g}" for timing in times.values())
    return [work, peer, seconds, times["peer"].over(times["ours"]), " / ".join(peaks)]
