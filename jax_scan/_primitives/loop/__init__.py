"""The primitives of `lax.scan`, and their rules."""
