"""Starting, watching and ending ranks. Nothing here knows of models or configs."""
