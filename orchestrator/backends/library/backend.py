import importlib
import importlib.util
from pathlib import Path

from orchestrator.backends.base import Backend, Build, Call, Candidate, Params
from orchestrator.devices import Device
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.base import Layout, Plan, Planner


class Library(Backend):
    """The baseline: BLAS through NumPy on a CPU, cuBLAS through torch on a GPU.

    Each family of ops has a module beside this one, whose `bind` returns the library call.
    """

    def files(self) -> list[Path]:
        return [*super().files(), Path(__file__).parent]

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if not importlib.util.find_spec(f"{__package__}.{problem.op.family}"):
            return f"there is no library baseline for {problem.op.name}; use baseline=own"
        if device.kind == "cpu" and problem.dtype != "float32":
            return f"NumPy's BLAS has no {problem.dtype}"
        return None

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        return Candidate(self, Plan("dense", Layout.MATRIX), "", {}, device.arch, {})

    def compile(self, candidate: Candidate) -> Build:
        return Build()

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        library = importlib.import_module("numpy" if device.kind == "cpu" else "torch")
        module = importlib.import_module(f"{__package__}.{problem.op.family}")
        call: Call = module.bind(library, problem, buffers)
        return call
