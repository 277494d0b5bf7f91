"""The base of the peers that have only attention, for NVIDIA GPUs from Hopper on."""

from typing import ClassVar

from orchestrator.backends.library.backend import Calling
from orchestrator.backends.library.passes import refusal
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Dense, Planner, Tiles
from orchestrator.util.devices import Device


class GpuAttention(Calling):
    """It compiles itself in the prepare step, on the measuring node."""

    distribution: ClassVar[str]
    lacks: ClassVar[tuple[str, ...]]  # Keys of the op.
    largest_head: ClassVar[int]

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        who, head_dim = f"backend {type(self).__name__.lower()}", problem.sizes.get("k", 0)
        if problem.op.family != "attention":
            return f"{who} has no routine for {problem.op.name}"
        if device.kind != "cuda" or device.capability < 90:
            return f"{who} needs an NVIDIA GPU of sm_90 or later"
        if not device.has(self.distribution):
            return f"{who} needs {self.distribution}, which kernelsweep's peers extra installs"
        if problem.dtype == "float32":
            return f"{who} needs float16 or bfloat16"
        if head_dim % 8 or (head_dim > self.largest_head and head_dim != 256):
            return f"{who} has no kernel for heads of {head_dim} values"
        return refusal(problem, who, *self.lacks)

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        if isinstance(planner, Tiles) and not isinstance(planner, Dense):
            return None
        return f"backend {type(self).__name__.lower()} plans by itself: use plan=tiles"
