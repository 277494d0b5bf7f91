"""A tensor expression, under the default schedule or one that MetaSchedule has found.

The driver holds these objects, so TVM is imported only inside their methods.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.kernels.common.dtypes import no_bfloat16
from orchestrator.kernels.common.program import Written, one_kernel
from orchestrator.kernels.common.simd import registers
from orchestrator.kernels.common.space import Params, Space
from orchestrator.kernels.masked_matmul import tvm
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Planner
from orchestrator.util.devices import Device
from orchestrator.util.imports import with_tvm

# The values of the parameter `schedule`, which hand-written kernels don't have.
DEFAULT, SEARCHED = "default", "searched"
SOURCE_FILE, RECORD_FILE = "kernel.tvm.py", "record.json"


@dataclass(frozen=True)
class Scheduled:
    """What passes from scheduling an expression to compiling it."""

    function: str  # As JSON.
    buffers: tuple[str, ...]  # The harness's names for its parameters.
    record: str
    key: str  # The JSON of equal functions can differ.


# The default schedule's hints, with their values on a CPU and on a GPU. See docs/expressions.md.
_HINTS = {
    "sketch": ((0, 1, 2, 3), (0, 1, 2, 3)),
    "threads": ((32, 128, 512), (64, 128, 256)),
    "outputs": ((4, 8, 12, 16), (4, 16, 32, 64)),
    "depth": ((16, 64), (8, 16, 32, 64)),
    "fetch": ((1, 2, 4), (1, 2, 8)),
    "unroll": ((16, 64, 512), (64, 512)),
}


def unsupported(problem: Problem, device: Device) -> str | None:
    op = problem.op
    if op.family != "expr":
        return tvm.unsupported(problem, device)
    if any(operand.dtype == "bfloat16" for operand in problem.operands.values()):
        if device.kind == "cpu":
            return "on a CPU, an expression has no operands of bfloat16"
        return no_bfloat16(device)
    return None


def space(problem: Problem, device: Device, planner: Planner) -> Space:
    hints = {name: values[device.kind != "cpu"] for name, values in _HINTS.items()}
    return Space({"schedule": (DEFAULT,), **hints})


def shortlist(problem: Problem, device: Device, planner: Planner) -> list[Params]:
    """Each hint changed by itself. The plain schedule is for where TVM miscompiles the others."""
    usual = _usual(device)
    return [usual | {"sketch": -1}] + [
        usual | {name: value}
        for name, values in space(problem, device, planner).axes.items()
        for value in values
        if value != usual[name]
    ]


def write(problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
    params = completed(params, device)
    writing = with_tvm("orchestrator.backends.tvm.meta.schedules")
    source, recipe = writing.write(problem, device, params)
    return one_kernel(planner, source, params, recipe)


def completed(params: Params, device: Device) -> Params:
    return params if params.get("schedule") == SEARCHED else _usual(device) | params


def _usual(device: Device) -> Params:
    hints = {"threads": 128, "outputs": 64, "depth": 16, "fetch": 8, "unroll": 512}
    if device.kind == "cpu":
        hints = {"threads": 512, "outputs": registers(device) // 2, "depth": 64, "fetch": 2}
        hints["unroll"] = 64
    return {"schedule": DEFAULT, "sketch": 0, **hints}


@dataclass(frozen=True)
class Individual:
    """A schedule as the cost model sees it."""

    params: Params
    features: NDArray[np.float32]
    score: float = 0.0  # The model's guess. Higher is faster.


@dataclass(frozen=True)
class MetaSchedule:
    """Proposes schedules that resemble the fastest so far. It travels to the builders."""

    problem: Problem
    device: Device

    def initial(self) -> Params:
        """The schedule to start with."""
        return completed({}, self.device)

    def describe(self, configs: list[Params]) -> list[Individual | None]:
        """Their parameters may come back in another spelling. None for one that it can't vary."""
        return list(map(self._population(0).described, configs))

    def evolve(
        self, timed: list[tuple[Individual, float]], count: int, seed: int
    ) -> list[Individual]:
        """Up to `count` new ones, from those with their microseconds, infinite for a failure."""
        return list(self._population(seed).evolve(timed, count))

    def _population(self, seed: int) -> Any:
        module = with_tvm(f"{__package__}.meta.population")
        return module.Population(self.problem, self.device, seed)
