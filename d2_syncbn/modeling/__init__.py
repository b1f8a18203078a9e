"""Model building, the heads that we register, and pretrained weights."""

from ..migration.moved_names import add_moved_modules

add_moved_modules(__name__)
