"""kernelsweep: sweeps that generate, compile, check and time kernels.

The names in `__all__` are public, and every other Python name in this package is private. The rest
of the stable interface is the command line, the config keys and the stored formats, as the docs
describe them.
"""

from orchestrator.api import KernelLaunch, TunedKernel, tune_expression

__all__ = ["KernelLaunch", "TunedKernel", "tune_expression"]
