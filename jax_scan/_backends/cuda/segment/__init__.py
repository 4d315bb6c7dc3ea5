"""The planner of segment reductions."""
