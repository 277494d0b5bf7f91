"""The built-in kernels, one folder an op, with the code that chooses their parameters.

A module named after a back end has `unsupported`, `space`, `shortlist` and what writes the kernel.
A `*_kernel.py` is Triton source that stands alone, and is read as text.
"""
