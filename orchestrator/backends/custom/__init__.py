"""The back ends of `op=custom` for C, C++, CUDA and callables, and what they share with Triton."""
