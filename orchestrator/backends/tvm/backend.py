import functools
import importlib
import importlib.util
from pathlib import Path
from types import ModuleType

from orchestrator.backends.base import Assembly, Backend, Build, Call, Candidate, Params, in_order
from orchestrator.devices import Device, version
from orchestrator.errors import StageError, Status
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.base import Layout, Plan, Planner


class Tvm(Backend):
    """Each family of ops has a module in `kernels`, with `unsupported`, `shortlist` and `write`."""

    def files(self) -> list[Path]:
        folder = Path(__file__).parent
        return [*super().files(), folder, folder.parent / "cuda"]

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if not importlib.util.find_spec(f"{__package__}.kernels.{problem.op.family}"):
            return f"backend tvm has no kernel for {problem.op.name}"
        reason: str | None = _kernels(problem).unsupported(problem, device)
        return reason

    def shortlist(self, problem: Problem, device: Device, planner: Planner) -> list[Params]:
        return list(_kernels(problem).shortlist(problem, device, planner))

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        plan, program, chosen = _kernels(problem).write(problem, device, planner, params)
        target = device.arch, _toolchain(device.arch)
        if len(program.steps) == 1 and not program.spans:
            return Candidate(self, plan, program.kernels["product"].source, chosen, *target)
        parts = {
            name: Candidate(self, Plan(name, Layout.MATRIX), kernel.source, kernel.params, *target)
            for name, kernel in program.kernels.items()
        }
        assembly = Assembly(parts, tuple(program.steps), program.spans)
        return Candidate(self, plan, "", chosen, *target, assembly)

    def import_compiler(self, arch: str) -> None:
        _compiler(arch)

    def compile(self, candidate: Candidate) -> Build:
        if (here := _toolchain(candidate.arch)) != candidate.toolchain:
            message = f"the nodes' compilers differ: {candidate.toolchain} and {here}"
            raise StageError(Status.COMPILE_ERROR, message, transient=True)
        build: Build = _compiler(candidate.arch).build(candidate.source, candidate.arch)
        return build

    def import_runtime(self, device: Device) -> None:
        _runtime(device)

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        runtime, manifest = _runtime(device), build.manifest
        load = functools.cache(lambda name: runtime.Binary(name, build.files[name]))
        setup, calls = (
            [load(launch.binary or manifest.binary).bind(launch, buffers) for launch in launches]
            for launches in (manifest.setup, manifest.launches)
        )
        in_order(setup)()
        runtime.wait()  # The binaries of the set-up are unloaded next.
        return in_order(calls)


def _compiler(arch: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{'cuda' if _is_cuda(arch) else 'cpu'}")


def _runtime(device: Device) -> ModuleType:
    module = "cuda.launch" if device.kind == "cuda" else "tvm.cpu_launch"
    return importlib.import_module(f"orchestrator.backends.{module}")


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
