"""The hooks of our trainer."""

from ...aliases import add_moved_modules

add_moved_modules(__name__)
