"""The VOC and COCO readers, and the training and test loaders."""

from ..migration.moved_names import add_moved_modules

add_moved_modules(__name__)
