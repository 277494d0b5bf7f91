"""The built-in kernels, one folder an op, with the code that chooses their parameters.

A module named after a back end has `unsupported`, `space`, `shortlist` and what writes the kernel.
A `triton*_kernel.py` stands alone, and is read as text. A `tvm_*_kernel.py` is made of the
vocabulary in `common`, and is traced: see docs/kernels.md.
"""
