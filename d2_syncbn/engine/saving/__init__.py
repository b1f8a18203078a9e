"""Checkpoints, the state that they hold, and the folder of a run."""
