"""The trainer, its loop and its step."""

from ..migration.moved_names import add_moved_modules

add_moved_modules(__name__)
