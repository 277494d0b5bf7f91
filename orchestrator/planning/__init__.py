"""From a mask to the tables that a kernel walks. NumPy only."""
