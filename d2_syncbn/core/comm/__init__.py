"""Collectives, process groups and gathering."""

from ...migration.moved_names import add_moved_modules

add_moved_modules(__name__)
