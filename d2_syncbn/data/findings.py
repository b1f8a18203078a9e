"""What a reader finds wrong with a data set."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from ..compat import get_logger
from ..core.errors import InputError, format_list
from .text import brief

logger = get_logger(__name__)

MAX_ERRORS = 100


class Findings:
    """Errors, which refuse a set, and notes on what was fixed while reading it."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._errors: list[str] = []
        self.notes: dict[str, list[str]] = defaultdict(list)

    def note(self, what: str, where: object) -> None:
        self.notes[what].append(brief(where, 200))

    def error(self, message: object) -> None:
        """Record an error. At `MAX_ERRORS` reading stops, so that a refusal is quick."""
        if len(self._errors) < MAX_ERRORS:
            self._errors.append(brief(message, 1000))
        if len(self._errors) >= MAX_ERRORS:
            self.raise_errors()

    @contextmanager
    def of(self, where: object) -> Iterator[None]:
        """Record an `InputError` of the block, which is about the file or entry ``where``."""
        try:
            yield
        except InputError as error:
            self.error(f"{brief(where)}: {error}")

    def raise_errors(self) -> None:
        if self._errors:
            count = str(len(self._errors))
            if len(self._errors) >= MAX_ERRORS:
                count = f"at least {count}"
            head = f"{self._subject} has {count} problem(s):"
            raise InputError("\n  ".join([head, *self._errors]))

    def warn(self, name: str) -> None:
        """Log all the notes on the data set ``name`` in one warning."""
        lines = [
            f"  {what} ({len(places)}): {format_list(dict.fromkeys(places))}"
            for what, places in self.notes.items()
        ]
        if lines:
            logger.warning("\n".join([f"Data set {name!r} has:", *lines]))
