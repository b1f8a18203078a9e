"""d2-syncbn demo, and the data and reference that only it uses."""

from .command import run

__all__ = ["run"]
