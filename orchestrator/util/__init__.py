"""Helpers that know nothing of kernels or sweeps."""
