"""`backend=torch`: PyTorch as a peer."""

import importlib
from types import ModuleType

from orchestrator.backends.base import Candidate
from orchestrator.backends.library import csr
from orchestrator.backends.library.attention import SDPA_KERNELS
from orchestrator.backends.library.backend import (
    Calling,
    bind_dense,
    is_dense,
    is_standard,
    lacks_plan,
)
from orchestrator.backends.library.passes import refusal
from orchestrator.backends.torch import bsr, flex
from orchestrator.backends.torch import csr as torch_csr
from orchestrator.kernels.common.dtypes import not_on_a_cpu
from orchestrator.kernels.common.space import Params, Space
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.planners import Csr, Layout, Plan, Planner
from orchestrator.runtime.build import Build
from orchestrator.runtime.launcher import Call
from orchestrator.util.devices import Device

# The routines that skip blocks. Each has `unsupported`, `space`, `shortlist`, `write` and `bind`.
_SPARSE: dict[str, ModuleType] = {"masked_matmul": bsr, "attention": flex}


class Torch(Calling):
    """The dense plan is `matmul` or SDPA, and tiles are torch's BSR routines or FlexAttention."""

    imports, further_plans, library_name = ("torch",), (Csr,), "torch"

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if not is_standard(problem):
            return f"backend torch has no routine for {problem.op.name}"
        if not device.has("torch"):
            return "backend torch needs torch, which kernelsweep's triton and gpu extras install"
        return not_on_a_cpu(problem, device)

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        if lack := lacks_plan("torch", problem, planner):
            return lack
        if isinstance(planner, Csr):
            if "output" in problem.masks and problem.dtype != "float32":
                return "torch's sampled_addmm on compressed rows takes only float32"
            return csr.unsupported(problem)
        if is_dense(problem, planner):
            is_sdpa = problem.op.family == "attention"
            return refusal(problem, "SDPA", "softcap", "sinks", "lse") if is_sdpa else None
        reason: str | None = _SPARSE[problem.op.family].unsupported(problem, device)
        return reason

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        if isinstance(planner, Csr):
            return csr.space(problem)
        if is_dense(problem, planner):
            several = problem.op.family == "attention" and device.kind == "cuda"
            return Space({"kernel": list(SDPA_KERNELS)} if several else {})
        space: Space = _SPARSE[problem.op.family].space(problem, device)
        return space

    def shortlist(self, problem: Problem, device: Device, planner: Planner) -> list[Params]:
        if is_dense(problem, planner) or isinstance(planner, Csr):
            return super().shortlist(problem, device, planner)
        return list(_SPARSE[problem.op.family].shortlist(problem, device))

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        if isinstance(planner, Csr):
            return self.candidate(device, planner.plan(problem, {}), params)
        if is_dense(problem, planner):
            return self.candidate(device, Plan("dense", Layout.MATRIX), params)
        return self.candidate(device, *_SPARSE[problem.op.family].write(problem, planner, params))

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        settings = self.settings(build)
        if (plan := settings.pop("plan")) == "dense":
            return bind_dense("torch", problem, buffers, **settings)
        if plan == Csr.name:
            return torch_csr.bind(problem, buffers, settings, device.kind)
        torch = importlib.import_module("torch")
        tensors = {name: torch.asarray(array) for name, array in buffers.items()}
        call: Call = _SPARSE[problem.op.family].bind(problem, tensors, settings, build)
        return call
