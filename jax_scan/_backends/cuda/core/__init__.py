"""What the planners of every kernel share."""
