"""The dense baseline, and the base of the back ends that call a library."""

import importlib
import json
from typing import Any, ClassVar, Literal

from orchestrator.backends.base import Backend, Candidate
from orchestrator.backends.library.attention import dense_twin
from orchestrator.backends.library.routines import ROUTINES
from orchestrator.kernels.common.space import Params
from orchestrator.masks.algebra import is_within_causal
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.user import UserOp
from orchestrator.planning.planners import Csr, Dense, Layout, Plan, Planner, Tiles
from orchestrator.runtime.build import Build
from orchestrator.runtime.launcher import Call
from orchestrator.util.devices import Device

_SETTINGS_FILE = "settings.json"
_GEMMS = "masked_matmul", "matmul"


class Calling(Backend):
    """Calls a library. A build holds the call's settings, and any Python source that it needs."""

    # What a row calls its sparse routines, where one of them stands in for the dense baseline.
    library_name: ClassVar[str] = ""

    def shortlist(self, problem: Problem, device: Device, planner: Planner) -> list[Params]:
        """A library has few settings, so all are worth trying."""
        return list(self.space(problem, device, planner))

    def compile(self, candidate: Candidate) -> Build:
        settings = {"plan": candidate.plan.name, **candidate.params}
        files = {_SETTINGS_FILE: json.dumps(settings, indent=1), "call.py": candidate.source}
        return Build(files={name: text.encode() for name, text in files.items() if text})

    def candidate(self, device: Device, plan: Plan, params: Params, source: str = "") -> Candidate:
        return Candidate(self, plan, source, params, device.arch, {}, recipe=plan.name)

    @staticmethod
    def settings(build: Build) -> Params:
        """The candidate's parameters, and its plan's name as `plan`."""
        settings: Params = json.loads(build.files[_SETTINGS_FILE])
        return settings


class Library(Calling):
    """The baseline: the dense routine of NumPy or torch, which ignores an output mask."""

    library: Literal["numpy", "torch"] | None = None

    def rivals(self, problem: Problem, device: Device) -> list["Library"]:
        """Itself, or both libraries where either could be the faster."""
        if device.kind == "cpu" and problem.op.family in _GEMMS and device.has("torch"):
            return [Library(library="numpy"), Library(library="torch")]
        return [self]

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if problem.op.family not in ROUTINES:
            return f"there is no library baseline for {problem.op.name}; use baseline=own"
        if self._library(problem, device) == "numpy" and problem.dtype != "float32":
            return f"NumPy's BLAS has no {problem.dtype}"
        return None

    def solves(self, problem: Problem, device: Device) -> Problem:
        """What its output is checked against. Dense attention ignores the mask."""
        if problem.op.family != "attention":
            return problem
        return dense_twin(problem, may_be_causal=self._library(problem, device) == "torch")

    def name_for(self, problem: Problem, device: Device) -> str:
        """The library and its routine."""
        op, library = problem.op, self._library(problem, device)
        if isinstance(op, UserOp):
            return f"baseline of {op.kind}"
        if op.family == "attention" and library == "torch":
            is_causal = is_within_causal(problem.masks["output"])
            return "torch sdpa causal" if is_causal else "torch sdpa"
        return f"{library} {'matmul' if op.family in _GEMMS else op.name}"

    def note(self, problem: Problem, device: Device) -> str | None:
        if problem.op.family not in _GEMMS and self._library(problem, device) == "numpy":
            return f"torch is not installed, so the baseline is NumPy's slower {problem.op.name}"
        return None

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        return self.candidate(device, Plan("dense", Layout.MATRIX), {})

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        return bind_dense(self._library(problem, device), problem, buffers)

    def _library(self, problem: Problem, device: Device) -> str:
        """NumPy has a good GEMM for CPUs, and nothing fused."""
        plain = problem.op.family in _GEMMS or not device.has("torch")
        return self.library or ("numpy" if device.kind == "cpu" and plain else "torch")


def is_dense(problem: Problem, planner: Planner) -> bool:
    """Whether a peer takes its dense routine."""
    return isinstance(planner, Dense) or not problem.masks


def lacks_plan(backend: str, problem: Problem, planner: Planner) -> str | None:
    """Why neither NumPy nor torch has a routine for it."""
    if problem.op.family == "linear" and not is_dense(problem, planner):
        return f"backend {backend} has only the dense routine for op=linear: use plan=dense"
    return None if isinstance(planner, Csr | Tiles) else f"backend {backend} has no plan of boxes"


def is_standard(problem: Problem) -> bool:
    """Whether the libraries know the op themselves. A user's op has only the user's baseline."""
    return problem.op.family in ROUTINES and not isinstance(problem.op, UserOp)


def bind_dense(name: str, problem: Problem, buffers: dict[str, Array], **options: Any) -> Call:
    library = importlib.import_module(name)
    arrays = {name: library.asarray(array) for name, array in buffers.items()}  # No copies.
    return ROUTINES[problem.op.family](library, problem, arrays, **options)
