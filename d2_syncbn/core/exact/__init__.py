"""The exact backend: collectives whose sums have one fixed order for each element."""
