"""`backend=triton`: our Triton kernels, and a user's."""

import dataclasses
import functools
import importlib
import json
from collections.abc import Callable
from types import ModuleType

from orchestrator.backends.base import Candidate
from orchestrator.backends.compiler import Compiler
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.kernels.common.dtypes import no_bfloat16
from orchestrator.kernels.common.program import Kernel
from orchestrator.kernels.common.space import Params, Space
from orchestrator.kernels.common.triton_recipe import RECIPE_FILE, SOURCE_FILE, Recipe
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import OnDevice, Planner
from orchestrator.runtime.build import Build, Launch, Manifest, Runtime
from orchestrator.util.devices import Device, version

# The module that writes the launches of each family of ops.
_KERNELS = {
    "masked_matmul": "kernels.masked_matmul.triton",
    "attention": "kernels.attention.triton",
    "matmul": "kernels.gemm.triton",
    "rows": "kernels.norm.triton",
    "custom": "backends.triton.custom",
}


class Triton(Compiler):
    """Triton kernels, compiled ahead of time. On a CPU they can run in Triton's interpreter."""

    plans_on_device = True

    interpret: bool = False

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if problem.op.family not in _KERNELS:
            return f"backend triton has no kernel for {problem.op.name}"
        if device.kind == "cpu" and not self.interpret:
            return "Triton needs a GPU; backend.interpret=true checks its kernels on a CPU"
        if not (device.has("triton") and device.has("torch")):
            return "backend triton needs kernelsweep's triton extra"
        if problem.dtype == "bfloat16" and (lack := no_bfloat16(device)):
            return lack
        return getattr(_writer(problem), "unsupported", lambda _: None)(problem)

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        if isinstance(planner, OnDevice) and device.kind != "cuda":
            return "with backend triton, plan=device needs an NVIDIA GPU"
        return super().unsupported_plan(problem, device, planner)

    def part(self, kernel: Kernel, arch: str) -> Candidate:
        """The kernel that plans attention on the device is TVM's."""
        is_own = isinstance(kernel.recipe, Recipe)
        return super().part(kernel, arch) if is_own else Tvm().part(kernel, arch)

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        space: Space = _writer(problem).space(problem, device, planner)
        return space

    def shortlist(self, problem: Problem, device: Device, planner: Planner) -> list[Params]:
        return list(_writer(problem).shortlist(problem, device, planner))

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        written = _writer(problem).write(problem, device, planner, params)
        return self._candidate(written, device.arch)

    def generator(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Callable[[], Candidate]:
        if problem.op.family != "custom":
            return super().generator(problem, device, planner, params)
        written = _writer(problem).write(problem, device, planner, params)
        return functools.partial(self._candidate, written, device.arch)

    def import_compiler(self, arch: str) -> None:
        if _is_gpu(arch):
            importlib.import_module(f"{__package__}.compiler")

    def compile(self, candidate: Candidate) -> Build:
        candidate.require_toolchain(self.toolchain(candidate.arch))
        source, recipe = candidate.source, candidate.recipe
        if _is_gpu(candidate.arch):
            from orchestrator.backends.triton.compiler import build

            return build(source, recipe, candidate.arch)
        # The interpreter needs nothing compiled, so the recipe with its source is the binary.
        whole = json.dumps({"recipe": dataclasses.asdict(recipe), "source": source}, indent=1)
        given = {name: (recipe.types[name], "0") for name in recipe.at_each_call}
        names = *recipe.buffers(recipe.tensors), *given
        launch = Launch(recipe.kernel, names, recipe.grid, scalars=given)
        files = {SOURCE_FILE: source.encode(), RECIPE_FILE: whole.encode()}
        return Build(Manifest(RECIPE_FILE, (launch,)), files)

    def toolchain(self, arch: str) -> dict[str, str]:
        return {"triton": version("triton")}

    def tools(self, device: Device) -> tuple[str, ...]:
        return ("triton",)

    def runtime(self, device: Device) -> Runtime:
        return Runtime("interpreter" if device.kind == "cpu" else "cubin")


def _writer(problem: Problem) -> ModuleType:
    return importlib.import_module(f"orchestrator.{_KERNELS[problem.op.family]}")


def _is_gpu(arch: str) -> bool:
    return arch.startswith(("sm_", "gfx"))
