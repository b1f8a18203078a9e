"""The hooks of our trainer."""
