"""The folder that ``d2-syncbn run`` puts first on PYTHONPATH."""
