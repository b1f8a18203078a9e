"""d2-syncbn run: an unchanged command, as if the machine had other GPUs. It needs torch alone."""
