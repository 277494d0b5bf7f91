"""NumPy and SciPy as a peer."""
