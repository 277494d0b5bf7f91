"""The built-in kernels, one folder an op, with the code that chooses their parameters.

A module named after a back end has `space`, `shortlist`, what writes the kernel, and `unsupported`
if it refuses some problems. A `triton*_kernel.py` is read as text, with any others of its kind
that it imports. A `tvm_*_kernel.py` is made of the vocabulary in `common`, and is traced: see
docs/kernels.md.
"""
