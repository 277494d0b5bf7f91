"""kernelsweep: sweeps that generate, compile, check and time kernels.

Every Python name in this package is private. The stable interface is the command line, the
config keys and the stored formats, as the docs describe them.
"""
