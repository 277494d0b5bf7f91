"""MKL as a peer."""
