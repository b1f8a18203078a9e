"""The hook that writes metrics."""

from collections.abc import Callable

from detectron2.engine import hooks
from detectron2.utils.events import EventWriter


class WriteMetrics(hooks.PeriodicWriter):
    """Opens its writers when training starts, so that a refused run leaves no file behind."""

    def __init__(self, build_writers: Callable[[], list[EventWriter]], period: int) -> None:
        self._writers: list[EventWriter]
        super().__init__([], period)
        self._build_writers = build_writers

    def before_train(self) -> None:
        self._writers += self._build_writers()
