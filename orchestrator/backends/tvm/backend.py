import importlib
import importlib.util
from pathlib import Path
from types import ModuleType

from orchestrator.backends.base import (
    Backend,
    Breeder,
    Build,
    Call,
    Candidate,
    Params,
    Runtime,
    Space,
    Tried,
)
from orchestrator.backends.load import load
from orchestrator.backends.tvm.breeder import MetaSchedule
from orchestrator.backends.tvm.handover import handover
from orchestrator.backends.tvm.kernels import expr
from orchestrator.backends.tvm.scheduled import RECORD_FILE
from orchestrator.devices import Device, version
from orchestrator.imports import with_tvm
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.conv2d import Conv2d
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
        if device.kind == "rocm":
            return "TVM's wheel has no ROCm: use backend=template or backend=triton"
        if not importlib.util.find_spec(f"{__package__}.kernels.{_family(problem, device)}"):
            return f"backend tvm has no kernel for {problem.op.name}"
        reason: str | None = _kernels(problem, device).unsupported(problem, device)
        return reason

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        if isinstance(planner, Boxes) and problem.op.family != "masked_matmul":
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

    def breeder(self, problem: Problem, device: Device) -> Breeder | None:
        return None if problem.op.roles else MetaSchedule(problem, device)

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        writer = expr if "schedule" in params else _kernels(problem, device)
        plan, program, chosen = writer.write(problem, device, planner, params)
        candidate: Candidate = program.candidate(
            self, plan, chosen, device.arch, _toolchain(device.arch)
        )
        return candidate

    def import_compiler(self, arch: str) -> None:
        _compiler(arch)

    def compile(self, candidate: Candidate) -> Build:
        candidate.require_toolchain(_toolchain(candidate.arch))
        build: Build = _compiler(candidate.arch).build(candidate)
        return build

    def handover(
        self, problem: Problem, build: Build, time_us: float | None, tried: Tried
    ) -> dict[str, bytes]:
        return handover(problem, build, time_us, tried) if RECORD_FILE in build.files else {}

    def tools(self, device: Device) -> tuple[str, ...]:
        return "apache-tvm", "apache-tvm-ffi", *(["nvidia-cuda-nvrtc"] * (device.kind == "cuda"))

    def runtime(self, device: Device) -> Runtime:
        return Runtime("tvm" if device.kind == "cpu" else "cubin")

    def import_runtime(self, device: Device) -> None:
        _runtime(device)

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        return load(_runtime(device), build, buffers)


def _compiler(arch: str) -> ModuleType:
    return with_tvm(f"{__package__}.{'cuda' if _is_cuda(arch) else 'cpu'}")


def _runtime(device: Device) -> ModuleType:
    if device.kind == "cuda":
        return importlib.import_module("orchestrator.backends.cuda.launch")
    return with_tvm(f"{__package__}.cpu_launch")


def _kernels(problem: Problem, device: Device) -> ModuleType:
    return importlib.import_module(f"{__package__}.kernels.{_family(problem, device)}")


def _family(problem: Problem, device: Device) -> str:
    """A convolution is one product for each image, unless it has groups."""
    if isinstance(problem.op, Conv2d):
        return "matmul" if problem.op.groups == 1 else "expr"
    if problem.op.family == "attention":
        return f"attention_{device.kind}"
    return problem.op.family


def _is_cuda(arch: str) -> bool:
    return arch.startswith("sm_")


def _toolchain(arch: str) -> dict[str, str]:
    versions = {name: version(name) for name in ("apache-tvm", "apache-tvm-ffi")}
    if _is_cuda(arch):
        from orchestrator.backends.cuda import nvrtc

        versions |= nvrtc.toolchain()
    return versions
