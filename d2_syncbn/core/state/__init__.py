"""A rank's own state of a model: what it is, comparing it, and putting it back."""
