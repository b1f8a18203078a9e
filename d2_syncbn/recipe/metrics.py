"""Which way a metric is better."""

import re

_TASK = r"(^|/)(bbox|segm|keypoints|box_proposals|sem_seg|panoptic_seg)(_TTA)?/"
# A class's name may follow, as in bbox/AP50-dog.
_SCORE = re.compile(_TASK + r"(A[PR][\w@]*|(m|fw|Boundary)?IoU|[mp]?ACC|[PSR]Q(_th|_st)?)(-.*)?$")


def known_mode(metric: str) -> str | None:
    """It is "max" for a score of our evaluators, "min" for a loss, and otherwise None."""
    if _SCORE.search(metric):
        return "max"
    words = re.split(r"[\W_\d]+", metric.rpartition("/")[2].lower())
    return "min" if "loss" in words else None
