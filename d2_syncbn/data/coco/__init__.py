"""Reading JSON files in the COCO format."""
