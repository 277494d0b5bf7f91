"""From masks to tiles and boxes. NumPy only."""
