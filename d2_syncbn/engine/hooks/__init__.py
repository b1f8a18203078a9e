"""The hooks of our trainer."""

from ...migration.moved_names import add_moved_modules

add_moved_modules(__name__)
