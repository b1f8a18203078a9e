"""The VOC and COCO readers, and the training and test loaders."""

from ..aliases import add_moved_modules

add_moved_modules(__name__)
