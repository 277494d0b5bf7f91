"""kernelsweep: sweeps that generate, compile, check and time kernels.

The names in `__all__` are public, as are those of `orchestrator.nn` and `orchestrator.extend`.
Every other Python name in this package is private. The rest of the stable interface is the command
line, the config keys and the stored formats, as the docs describe them.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.api.dispatcher import Dispatcher, tuned
    from orchestrator.api.expressions import KernelLaunch, TunedKernel, tune_expression
    from orchestrator.api.frame import results
    from orchestrator.api.loading import load
    from orchestrator.api.plotting import plot
    from orchestrator.api.portfolio import Portfolio, portfolio
    from orchestrator.api.sweeping import sweep
    from orchestrator.api.tuning import tune
    from orchestrator.api.tuning_result import Tuning
    from orchestrator.runtime.kernel import Kernel

_HOMES = {
    "api.dispatcher": ("Dispatcher", "tuned"),
    "api.expressions": ("KernelLaunch", "TunedKernel", "tune_expression"),
    "api.frame": ("results",),
    "api.loading": ("load",),
    "api.plotting": ("plot",),
    "api.portfolio": ("Portfolio", "portfolio"),
    "api.sweeping": ("sweep",),
    "api.tuning": ("tune",),
    "api.tuning_result": ("Tuning",),
    "runtime.kernel": ("Kernel",),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> object:
    """Every process of ours imports this file, so it imports nothing until it is asked."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
