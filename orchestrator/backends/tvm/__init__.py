"""Our kernels in Python and users' tensor expressions, compiled by TVM."""
