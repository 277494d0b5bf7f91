"""Kernels written in TVMScript, and compiled by TVM."""
