"""Kernels written in Triton, and compiled ahead of time."""
