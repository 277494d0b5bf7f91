"""Kernels and standalone profilers in C++, CUDA and HIP, from Jinja templates."""
