"""Reading folders in the Pascal VOC format."""
