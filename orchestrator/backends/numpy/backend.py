"""`backend=numpy`: NumPy and SciPy as a peer."""

import itertools

import numpy as np

from orchestrator.backends.base import Candidate
from orchestrator.backends.library import blocks
from orchestrator.backends.library.backend import Calling, bind_dense, is_dense, is_standard
from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.planners import Layout, Plan, Planner, Tiles
from orchestrator.runtime.build import Build
from orchestrator.runtime.launcher import Call, Returning
from orchestrator.util.devices import Device


class Numpy(Calling):
    """The dense plan is NumPy's BLAS, and tiles are SciPy's BSR matrices."""

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if not is_standard(problem):
            return f"backend numpy has no routine for {problem.op.name}"
        if device.kind != "cpu":
            return "backend numpy runs on a CPU only: use device=cpu"
        if problem.dtype != "float32":
            return f"NumPy's BLAS has no {problem.dtype}"
        return None

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        if not isinstance(planner, Tiles):
            return "backend numpy has no plan of boxes"
        if is_dense(problem, planner):
            return None
        if problem.op.family == "attention":
            return "SciPy has no sparse attention: use plan=dense"
        return blocks.unsupported(problem, "SciPy's BSR product", ("weight",))

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        assert isinstance(planner, Tiles)
        if is_dense(problem, planner):
            return self.candidate(device, Plan("dense", Layout.MATRIX), {})
        return self.candidate(device, blocks.plan(problem, planner), {})

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        if self.settings(build)["plan"] == "dense":
            return bind_dense("numpy", problem, buffers)
        from scipy.sparse import bsr_array

        mask, matrices = problem.masks["weight"], len(buffers["O"])
        weights: dict[int, Array] = {}
        for layout in range(mask.heads):
            pointers, _, columns = blocks.structure(mask, layout)
            stack = blocks.of_layout(buffers["W"], layout, mask.heads)
            values, kept = blocks.packed(stack, mask, layout)
            own = [bsr_array((data * kept, columns, pointers), mask.shape) for data in values]
            weights.update(zip(range(layout, matrices, mask.heads), itertools.cycle(own)))
        inputs = np.broadcast_to(buffers["I"], (matrices, *buffers["I"].shape[-2:]))
        return Returning(lambda: [weights[b] @ inputs[b].T for b in range(matrices)])
