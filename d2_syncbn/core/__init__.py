"""The mathematics and the collectives. Nothing here imports detectron2 or sees a cfg."""

from ..aliases import add_moved_modules

add_moved_modules(__name__)
