"""A back end with nothing to generate, compile or time, for simulated devices."""

import time
from dataclasses import dataclass

import numpy as np

from orchestrator.backends.base import Backend, Candidate
from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.planners import Layout, Plan, Planner
from orchestrator.runtime.build import Build
from orchestrator.runtime.launcher import Call
from orchestrator.util.devices import Device


@dataclass(frozen=True)
class Kernel:
    """A call that does no work."""

    buffers: dict[str, Array]
    time_us: float
    device_ms: float

    def __call__(self) -> None:
        """Only the check calls it."""
        np.matmul(self.buffers["W"], self.buffers["I"].swapaxes(1, 2), out=self.buffers["O"])

    def occupy(self) -> None:
        time.sleep(self.device_ms / 1e3)


class Empty(Backend):
    """A back end whose points cost only the framework's own time."""

    device_ms: float = 0.0  # For how long a measurement holds its device.

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        plan = Plan(planner.name, Layout.MATRIX)
        source = problem.key  # So each point has a build of its own.
        return Candidate(self, plan, source, params, device.arch, {})

    def compile(self, candidate: Candidate) -> Build:
        return Build(files={"kernel.txt": candidate.source.encode()})

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        return Kernel(buffers, time_us=1 + problem.sizes["m"], device_ms=self.device_ms)
