"""The public functions: validation, promotion and pytrees."""
