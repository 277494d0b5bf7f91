"""`backend=tvm`, the default."""

import importlib
from types import ModuleType

from orchestrator.backends.base import Candidate
from orchestrator.backends.compiler import Compiler
from orchestrator.kernels.common.space import Params, Space
from orchestrator.ops.base import Problem
from orchestrator.ops.gemm import Conv2d
from orchestrator.planning.planners import PRODUCTS, Bitmap, Boxes, Csr, FinerTiles, Planner
from orchestrator.runtime.build import Build, Runtime
from orchestrator.util.devices import Device, version
from orchestrator.util.imports import with_tvm

# The module that writes the kernels of each family of ops.
_KERNELS = {
    "masked_matmul": "kernels.masked_matmul.tvm",
    "linear": "kernels.masked_matmul.tvm",
    "attention": "kernels.attention.tvm_{device}",
    "matmul": "kernels.gemm.tvm",
    "conv2d": "kernels.gemm.tvm",
    "rows": "kernels.norm.tvm",
    "expr": "backends.tvm.expr",
}


class Tvm(Compiler):
    """Our hand-scheduled kernels, and MetaSchedule's schedules for tensor expressions."""

    plans_on_device = True
    further_plans = Csr, Bitmap, FinerTiles

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if device.kind == "rocm":
            return "TVM's wheel has no ROCm: use backend=template or backend=triton"
        if problem.op.family not in _KERNELS:
            return f"backend tvm has no kernel for {problem.op.name}"
        reason: str | None = _kernels(problem, device).unsupported(problem, device)
        return reason

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        if problem.op.family in PRODUCTS:
            reason: str | None = _kernels(problem, device).unsupported_plan(
                problem, device, planner
            )
            return reason
        if isinstance(planner, Boxes):
            return f"{problem.op.name} has no plan of boxes: use plan=tiles"
        return None

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        if isinstance(planner, Boxes):
            return Space()  # Each trial would build every box again.
        space: Space = _kernels(problem, device).space(problem, device, planner)
        return space

    def shortlist(self, problem: Problem, device: Device, planner: Planner) -> list[Params]:
        if isinstance(planner, Boxes):
            return []
        return list(_kernels(problem, device).shortlist(problem, device, planner))

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        writer = _kernels(problem, device)
        if "schedule" in params:
            writer = importlib.import_module(f"{__package__}.expr")
        written = writer.write(problem, device, planner, params)
        return self._candidate(written, device.arch)

    def import_compiler(self, arch: str) -> None:
        with_tvm(f"{__package__}.build")

    def compile(self, candidate: Candidate) -> Build:
        candidate.require_toolchain(self.toolchain(candidate.arch))
        build: Build = with_tvm(f"{__package__}.build").build(candidate)
        return build

    def toolchain(self, arch: str) -> dict[str, str]:
        versions = {name: version(name) for name in ("apache-tvm", "apache-tvm-ffi")}
        if arch.startswith("sm_"):
            from orchestrator.backends.cuda import nvrtc

            versions |= nvrtc.toolchain()
        return versions

    def tools(self, device: Device) -> tuple[str, ...]:
        return "apache-tvm", "apache-tvm-ffi", *(["nvidia-cuda-nvrtc"] * (device.kind == "cuda"))

    def runtime(self, device: Device) -> Runtime:
        return Runtime("tvm" if device.kind == "cpu" else "cubin")


def _kernels(problem: Problem, device: Device) -> ModuleType:
    """A convolution is one product for each image, unless it has groups."""
    op = problem.op
    family = "expr" if isinstance(op, Conv2d) and op.groups > 1 else op.family
    return importlib.import_module(f"orchestrator.{_KERNELS[family].format(device=device.kind)}")
