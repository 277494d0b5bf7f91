import importlib
import importlib.util
from pathlib import Path
from types import ModuleType

from orchestrator.backends.base import Backend, Build, Call, Candidate, Params
from orchestrator.devices import Device, version
from orchestrator.errors import StageError, Status
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.base import Planner


class Tvm(Backend):
    """Each op has a module in `kernels`, with `unsupported`, `shortlist` and `write`."""

    def files(self) -> list[Path]:
        folder = Path(__file__).parent
        return [*super().files(), folder, folder.parent / "cuda"]

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if not importlib.util.find_spec(f"{__package__}.kernels.{problem.op.name}"):
            return f"backend tvm has no kernel for {problem.op.name}"
        reason: str | None = _kernels(problem).unsupported(problem, device)
        return reason

    def shortlist(self, problem: Problem, device: Device) -> list[Params]:
        return list(_kernels(problem).shortlist(problem, device))

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        plan, source, chosen = _kernels(problem).write(problem, device, planner, params)
        return Candidate(self, plan, source, chosen, device.arch, _toolchain(device.arch))

    def compile(self, candidate: Candidate) -> Build:
        if (here := _toolchain(candidate.arch)) != candidate.toolchain:
            message = f"the nodes' compilers differ: {candidate.toolchain} and {here}"
            raise StageError(Status.COMPILE_ERROR, message, transient=True)
        from orchestrator.backends.tvm import cpu, cuda

        target = cuda if _is_cuda(candidate.arch) else cpu
        build: Build = target.build(candidate.source, candidate.arch)
        return build

    def import_runtime(self, device: Device) -> None:
        module = "cuda.launch" if device.kind == "cuda" else "tvm.cpu"
        importlib.import_module(f"orchestrator.backends.{module}")

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        if device.kind == "cuda":
            from orchestrator.backends.cuda.launch import CubinCall

            return CubinCall(build, buffers)
        from orchestrator.backends.tvm import cpu

        return cpu.load(build, buffers)


def _kernels(problem: Problem) -> ModuleType:
    return importlib.import_module(f"{__package__}.kernels.{problem.op.name}")


def _is_cuda(arch: str) -> bool:
    return arch.startswith("sm_")


def _toolchain(arch: str) -> dict[str, str]:
    versions = {name: version(name) for name in ("apache-tvm", "apache-tvm-ffi")}
    if _is_cuda(arch):
        from orchestrator.backends.cuda import nvrtc

        versions |= nvrtc.toolchain()
    return versions
