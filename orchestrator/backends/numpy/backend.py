"""`backend=numpy`: NumPy and SciPy as a peer."""

import numpy as np

from orchestrator.backends.base import Candidate
from orchestrator.backends.library import blocks, csr
from orchestrator.backends.library.backend import (
    Calling,
    bind_dense,
    is_dense,
    is_standard,
    lacks_plan,
)
from orchestrator.backends.numpy import bsr
from orchestrator.kernels.common.space import Params, Space
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.entry_reference import sparse_matrix
from orchestrator.ops.masked_matmul import has_transposed_i
from orchestrator.planning.planners import Csr, Layout, Plan, Planner, Tiles
from orchestrator.runtime.build import Build
from orchestrator.runtime.hosts import CpuHost
from orchestrator.runtime.launcher import Call, Returning
from orchestrator.util.devices import Device


class Numpy(Calling):
    """The dense plan is NumPy's BLAS, as are tiles, or else SciPy's. CSR is SciPy's."""

    further_plans, library_name = (Csr,), "scipy"

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if not is_standard(problem):
            return f"backend numpy has no routine for {problem.op.name}"
        if device.kind != "cpu":
            return "backend numpy runs on a CPU only: use device=cpu"
        if problem.dtype != "float32":
            return f"NumPy's BLAS has no {problem.dtype}"
        return None

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        if reason := lacks_plan("numpy", problem, planner):
            return reason
        if isinstance(planner, Csr):
            return "SciPy has no SDDMM" if "output" in problem.masks else csr.unsupported(problem)
        if is_dense(problem, planner):
            return None
        if problem.op.family == "attention":
            return "SciPy has no sparse attention: use plan=dense"
        return blocks.unsupported(problem, "NumPy's block product", ("weight",))

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        has_blocks = isinstance(planner, Tiles) and not is_dense(problem, planner)
        return Space({"routine": bsr.ROUTINES} if has_blocks else {})

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        if isinstance(planner, Csr):
            return self.candidate(device, planner.plan(problem, {}), {})
        assert isinstance(planner, Tiles)
        if is_dense(problem, planner):
            return self.candidate(device, Plan("dense", Layout.MATRIX), {})
        chosen: Params = {"routine": bsr.default_routine(problem), **params}
        return self.candidate(device, blocks.plan(problem, planner), chosen)

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        if (settings := self.settings(build))["plan"] == "dense":
            return bind_dense("numpy", problem, buffers)
        if settings["plan"] != Csr.name:
            return bsr.bind(problem, buffers, str(settings["routine"]))
        own = sorted(csr.products(problem, buffers, CpuHost()), key=lambda p: p.out.ctypes.data)
        ready = np.asarray if has_transposed_i(problem) else bsr.transposed
        pairs = [(sparse_matrix(product.mask, product.w), product.i) for product in own]
        return Returning(lambda: [weight @ ready(dense) for weight, dense in pairs])
