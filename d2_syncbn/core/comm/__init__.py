"""Collectives, process groups and gathering."""
