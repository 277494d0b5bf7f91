"""Kernels for use elsewhere: loaded into Python, or written as a folder of source."""
