"""The best parameters that searches have found, and how near two problems are to each other."""

import math
from dataclasses import dataclass, field

from orchestrator.backends.base import Backend
from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Problem
from orchestrator.util.devices import Device
from orchestrator.util.keys import digest

# Distances count in doublings of a size.
_OTHER = {"device": 1.0, "dtype": 2.0, "problem": 0.25}


@dataclass(frozen=True)
class Winner:
    """The best parameters for one problem and device, from which similar searches start."""

    labels: dict[str, str]  # Its device model, dtype and problem.
    sizes: dict[str, float]
    plan: str = ""
    params: Params = field(default_factory=dict)
    time_us: float = 0.0
    harness: str = ""  # The version that took the time. Another one's time is not trusted.
    dependencies_key: str = ""

    @staticmethod
    def place_of(problem: Problem, device: Device) -> "Winner":
        """With only what a distance needs."""
        sizes = {
            **problem.sizes,
            **{f"block_{axis}": side for axis, side in problem.block.items()},
            "matrices": problem.op.output_shape()[0],
            "density": max(problem.density, 1e-9),
        }
        return Winner(
            {"device": device.model, "dtype": problem.dtype, "problem": problem.key}, sizes
        )

    def distance(self, other: "Winner") -> float:
        shared = sorted(self.sizes.keys() & other.sizes.keys())
        steps = sum(abs(math.log2(self.sizes[name] / other.sizes[name])) for name in shared)
        return steps + sum(far for n, far in _OTHER.items() if self.labels[n] != other.labels[n])


def family_key(op_kind: str, backend: Backend, device: Device) -> str:
    """No code is part of it: a winner only suggests where to start, also after an edit."""
    return digest(op_kind, type(backend).__qualname__, device.kind)
