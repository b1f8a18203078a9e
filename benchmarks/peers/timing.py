"""One row of the table."""

import gc
from collections.abc import Callable

from ..common import interleaved, peak_mib
from ..report import Timing

Work = Callable[[], object]


def row(work: str, peer: str, ours: Timing, theirs: Timing, memory: str = "") -> list[str]:
    return [work, peer, f"{ours.median:.3g} / {theirs.median:.3g}", theirs.over(ours), memory]


def compare(
    work: str, peer: str, ours: Work, theirs: Work, *, rounds: int = 3, memory: bool = False
) -> list[str]:
    peaks = [f"{peak_mib(each, 'cpu'):.0f}" for each in (ours, theirs) if memory]
    gc.collect()
    times = interleaved({"ours": ours, "peer": theirs}, rounds, warm_up=not memory)
    return row(work, peer, times["ours"], times["peer"], " / ".join(peaks))
