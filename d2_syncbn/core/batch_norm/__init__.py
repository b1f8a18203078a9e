"""The synchronised layer, its arithmetic, and converting models to it and back."""
