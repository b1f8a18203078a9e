"""The trainer, its loop and its step."""

from ..aliases import add_moved_modules

add_moved_modules(__name__)
