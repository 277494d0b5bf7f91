import importlib
import importlib.util
from pathlib import Path
from types import ModuleType

from orchestrator.backends.base import Backend, Build, Call, Candidate, Params, Runtime, Space
from orchestrator.backends.dtypes import no_bfloat16
from orchestrator.backends.load import load
from orchestrator.devices import Device, version
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.base import Planner
from orchestrator.planning.planners import Tiles


class Triton(Backend):
    """Each family of ops has a module beside this one.

    That has `unsupported`, `space`, `shortlist` and `write`.
    """

    interpret: bool = False

    def files(self) -> list[Path]:
        folder = Path(__file__).parent
        return [*super().files(), folder, folder.parent / "cuda"]

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if not importlib.util.find_spec(f"{__package__}.{problem.op.family}"):
            return f"backend triton has no kernel for {problem.op.name}"
        if device.kind == "cpu" and not self.interpret:
            return "Triton needs a GPU; backend.interpret=true checks its kernels on a CPU"
        if not (device.has("triton") and device.has("torch")):
            return "backend triton needs kernelsweep's triton extra"
        if problem.dtype == "bfloat16" and (lack := no_bfloat16(device)):
            return lack
        reason: str | None = _writer(problem).unsupported(problem)
        return reason

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        if not isinstance(planner, Tiles):
            return "backend triton has no plan of boxes: use plan=tiles"
        return None

    def note(self, problem: Problem, device: Device) -> str | None:
        if device.kind == "cpu" and self.interpret:
            return "the times are those of Triton's interpreter, and say nothing about a GPU"
        return None

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        space: Space = _writer(problem).space(problem, device, planner)
        return space

    def shortlist(self, problem: Problem, device: Device, planner: Planner) -> list[Params]:
        return list(_writer(problem).shortlist(problem, device, planner))

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        plan, program, chosen = _writer(problem).write(problem, device, planner, params)
        candidate: Candidate = program.candidate(self, plan, chosen, device.arch, _toolchain())
        return candidate

    def import_compiler(self, arch: str) -> None:
        _compiler(arch)

    def compile(self, candidate: Candidate) -> Build:
        candidate.require_toolchain(_toolchain())
        arch = candidate.arch
        build: Build = _compiler(arch).build(candidate.source, candidate.recipe, arch)
        return build

    def tools(self, device: Device) -> tuple[str, ...]:
        return ("triton",)

    def runtime(self, device: Device) -> Runtime:
        return Runtime("interpreter" if device.kind == "cpu" else "cubin")

    def import_runtime(self, device: Device) -> None:
        for module in ("torch", "triton") if device.kind == "cpu" else ():
            importlib.import_module(module)
        _runtime(device)

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        return load(_runtime(device), build, buffers)


def _writer(problem: Problem) -> ModuleType:
    return importlib.import_module(f"{__package__}.{problem.op.family}")


def _compiler(arch: str) -> ModuleType:
    on_gpu = arch.startswith(("sm_", "gfx"))
    return importlib.import_module(f"{__package__}.{'compiler' if on_gpu else 'interpreter'}")


def _runtime(device: Device) -> ModuleType:
    module = "cuda.launch" if device.kind == "cuda" else "triton.interpreter"
    return importlib.import_module(f"orchestrator.backends.{module}")


def _toolchain() -> dict[str, str]:
    return {"triton": version("triton")}
