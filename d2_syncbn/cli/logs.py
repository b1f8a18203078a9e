"""A command's log: all of it in log.txt, and on the console only what a person follows."""

import logging
import logging.handlers
import os
import re
import sys

from detectron2.utils.file_io import PathManager

from ..core.comm.collectives import get_rank
from . import hide_library_warnings

_LOGGERS = ("detectron2", "fvcore")
# These describe their input or their timings at length. Their warnings still reach the console.
_TALKATIVE = (
    "fvcore",
    "detectron2.checkpoint",
    "detectron2.data",
    "detectron2.engine.defaults",
    "detectron2.evaluation",
)
_TERMINAL_CODES = re.compile(r"\x1b\[[\d;]*m|\r")


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _TERMINAL_CODES.sub("", super().format(record))


class _ConsoleFormatter(_PlainFormatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname}: " if record.levelno >= logging.WARNING else ""
        return f"[{self.formatTime(record, '%H:%M:%S')}] {level}{record.message.lstrip(' ')}"


def _belongs_on_console(record: logging.LogRecord) -> bool:
    if record.exc_info:  # the command prints the error that ends it
        return False
    lowest = logging.WARNING if record.name.startswith(_TALKATIVE) else logging.INFO
    return record.levelno >= lowest


class CommandLog:
    """Takes over detectron2's loggers. Records wait in memory until the run owns its folder."""

    def __init__(self, *, console: bool = True) -> None:
        hide_library_warnings()
        self._buffer = logging.handlers.MemoryHandler(capacity=1)  # it keeps all, without a target
        handlers: list[logging.Handler] = [self._buffer]
        if console and get_rank() == 0:
            printer = logging.StreamHandler(sys.stdout)
            printer.setFormatter(_ConsoleFormatter())
            printer.addFilter(_belongs_on_console)
            handlers.append(printer)
        for logger in map(logging.getLogger, _LOGGERS):
            logger.setLevel(logging.DEBUG)
            logger.propagate = False
            logger.handlers = list(handlers)

    def write_to(self, folder: str) -> None:
        """Append all records, past and future, to this rank's file in ``folder``."""
        PathManager.mkdirs(folder)
        path = os.path.join(folder, f"log.txt.rank{get_rank()}" if get_rank() else "log.txt")
        file = logging.StreamHandler(PathManager.open(path, "a", encoding="utf-8"))
        layout = "[%(asctime)s] %(name)s %(levelname)s: %(message)s"
        file.setFormatter(_PlainFormatter(layout, "%m/%d %H:%M:%S"))
        self._buffer.setTarget(file)
        self._buffer.flush()
