"""A sweep: its axes and constraints, the loop over its points, and what it writes and prints."""
