import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from orchestrator.backends.base import Backend, Build, Call, Candidate, Params, Space
from orchestrator.backends.load import load
from orchestrator.devices import Device, version
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.base import Planner
from orchestrator.planning.planners import Boxes


class Tvm(Backend):
    """Each family of ops has a module in `kernels`.

    That has `unsupported`, `space`, `shortlist` and `write`.
    """

    def files(self) -> list[Path]:
        folder = Path(__file__).parent
        return [*super().files(), folder, folder.parent / "cuda"]

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if not importlib.util.find_spec(f"{__package__}.kernels.{problem.op.family}"):
            return f"backend tvm has no kernel for {problem.op.name}"
        reason: str | None = _kernels(problem).unsupported(problem, device)
        return reason

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        if isinstance(planner, Boxes) and problem.op.family != "masked_matmul":
            return f"{problem.op.name} has no plan of boxes: use plan=tiles"
        return None

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        if isinstance(planner, Boxes):
            return Space()  # Each trial would build every box again.
        space: Space = _kernels(problem).space(problem, device, planner)
        return space

    def shortlist(self, problem: Problem, device: Device, planner: Planner) -> list[Params]:
        if isinstance(planner, Boxes):
            return []
        return list(_kernels(problem).shortlist(problem, device, planner))

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        plan, program, chosen = _kernels(problem).write(problem, device, planner, params)
        candidate: Candidate = program.candidate(
            self, plan, chosen, device.arch, _toolchain(device.arch)
        )
        return candidate

    def import_compiler(self, arch: str) -> None:
        _compiler(arch)

    def compile(self, candidate: Candidate) -> Build:
        candidate.require_toolchain(_toolchain(candidate.arch))
        build: Build = _compiler(candidate.arch).build(candidate.source, candidate.arch)
        return build

    def import_runtime(self, device: Device) -> None:
        _runtime(device)

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        return load(_runtime(device), build, buffers)


def _compiler(arch: str) -> ModuleType:
    return _with_tvm("cuda" if _is_cuda(arch) else "cpu")


def _runtime(device: Device) -> ModuleType:
    if device.kind == "cuda":
        return importlib.import_module("orchestrator.backends.cuda.launch")
    return _with_tvm("cpu_launch")


def _with_tvm(module: str) -> ModuleType:
    """TVM imports torch wherever it is installed. That takes seconds, and gets us nothing."""
    hidden = "torch" not in sys.modules
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module(f"{__package__}.{module}")
    finally:
        if hidden:
            del sys.modules["torch"]


def _kernels(problem: Problem) -> ModuleType:
    return importlib.import_module(f"{__package__}.kernels.{problem.op.family}")


def _is_cuda(arch: str) -> bool:
    return arch.startswith("sm_")


def _toolchain(arch: str) -> dict[str, str]:
    versions = {name: version(name) for name in ("apache-tvm", "apache-tvm-ffi")}
    if _is_cuda(arch):
        from orchestrator.backends.cuda import nvrtc

        versions |= nvrtc.toolchain()
    return versions
