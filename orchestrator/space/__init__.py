"""Which points a sweep has: its axes, its constraints, and the search over them."""
