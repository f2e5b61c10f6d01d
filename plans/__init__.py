"""The planner and the built-in protocols."""
