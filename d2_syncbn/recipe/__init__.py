"""What a config means: one interface, with a YAML and a LazyConfig implementation."""
