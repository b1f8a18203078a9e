"""Opening other people's checkpoints and configs without running code that they hold."""
