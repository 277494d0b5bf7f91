"""The back ends of a user's callable, and of the user's baseline."""

import inspect
import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from orchestrator.backends.base import Backend, Candidate
from orchestrator.backends.custom.base import OwnBackend, given_op
from orchestrator.backends.triton import custom as triton
from orchestrator.backends.triton.backend import Triton
from orchestrator.kernels.common.space import Params, Space
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.custom.definition import Definition
from orchestrator.ops.custom.given import Given
from orchestrator.ops.user import KernelFile
from orchestrator.planning.planners import Layout, Plan, Planner
from orchestrator.runtime.build import Build, Launch, Manifest, Runtime
from orchestrator.runtime.function import CALL_FILE, PICKLE_FILE, SOURCE_FILE, VALUES_FILE, storing
from orchestrator.runtime.launcher import Call, Storing
from orchestrator.util.arrays import as_torch, is_tensor
from orchestrator.util.caches import per_sweep
from orchestrator.util.callables import pickled
from orchestrator.util.devices import Device
from orchestrator.util.keys import digest


class OwnFunction(OwnBackend):
    """It is called with the arguments and a configuration, and compiles by itself if it must."""

    interpret: bool = False  # It is a Triton kernel, which may run in the interpreter.

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        op = given_op(problem)
        is_triton = triton.needs_its_launcher(op)
        if is_triton and device.kind == "cpu" and not self.interpret:
            return Triton().unsupported(problem, device)
        homes = {layout.home for layout in op.arguments.arrays.values()}
        if device.kind != "cpu" and homes == {"numpy"} and not is_triton:
            return "the callable's arrays are NumPy's: set device=cpu, or make tensors of torch"
        return super().unsupported(problem, device)

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        if triton.needs_its_launcher(given_op(problem)):
            return triton.space(problem, device, planner)
        return super().space(problem, device, planner)

    def compile(self, candidate: Candidate) -> Build:
        build: Build = candidate.recipe.build
        return build

    def tools(self, device: Device) -> tuple[str, ...]:
        return ()

    def runtime(self, device: Device) -> Runtime:
        return Runtime("function")

    def _generator(
        self, op: Given, device: Device, plan: Plan, params: Params
    ) -> Callable[[], Candidate]:
        arguments, (key, files) = op.arguments, _code(op.file)
        is_triton = triton.needs_its_launcher(op)
        call = triton.own_launch(op, params) if is_triton else _binding(op, params)
        tensors = [
            n for n, layout in arguments.arrays.items() if is_triton or layout.home != "numpy"
        ]
        buffers = {name: b for name in arguments.passed if (b := arguments.buffer_of(name))}
        call |= {"buffers": buffers, "tensors": tensors, "outputs": op.checked}
        values = arguments.constants | params
        files = files | {CALL_FILE: json.dumps(call, indent=1).encode()}
        files[VALUES_FILE] = pickle.dumps(values | {"*": params})
        build = Build(Manifest(CALL_FILE, (Launch("kernel", tuple(buffers.values())),)), files)
        recipe = _Recipe(digest(key, call, arguments.described()), build)
        return partial(Candidate, self, plan, "", params, device.arch, {}, recipe=recipe)


@dataclass(frozen=True)
class _Recipe:
    """The build itself. Equal callables need not have equal pickles, so it has a key."""

    key: str
    build: Build


@per_sweep
def _code(file: KernelFile) -> tuple[str, dict[str, bytes]]:
    """The key and the files of the callable."""
    if not isinstance(file, Definition):
        return digest(file.source), {SOURCE_FILE: file.source.encode()}
    found = pickled(file.get("kernel"), "the kernel")
    return found.key, {PICKLE_FILE: found.payload}


def _binding(op: Given, params: Params) -> dict[str, Any]:
    """The names that go by place, and those that go by name. `*` is the whole configuration."""
    passed, function = list(op.arguments.passed), op.file.get("kernel")
    signature = inspect.signature(function)
    takes = signature.parameters.values()
    named = [p.name for p in takes if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    takes_all = any(p.kind is p.VAR_KEYWORD for p in takes)
    by_place = [] if set(passed) <= set(named) else passed
    by_name = {name: name for name in passed if not by_place}
    by_name |= {name: name for name in params if name in named or takes_all}
    try:
        bound = signature.bind_partial(*by_place, **by_name).arguments
        left = [p for p in takes if p.name not in bound and p.name in named]
        if len(by_name.keys() & params.keys()) < len(params) or "config" in (p.name for p in left):
            wanted = [p.name for p in left if p.default is p.empty or p.name == "config"]
            by_name[wanted[0] if wanted else "config"] = "*"
        signature.bind(*by_place, **by_name)
    except TypeError as error:
        raise op.file.error(
            f"the kernel should take {', '.join(passed)}, and then its parameters "
            f"({', '.join(params)}) by name or as one dict, and it takes {signature}: {error}"
        ) from None
    return {"by_place": by_place, "by_name": by_name}


class Baseline(Backend):
    """The function `baseline` of a file that has `args`."""

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        return Candidate(self, Plan("dense", Layout.MATRIX), "", {}, device.arch, {})

    def compile(self, candidate: Candidate) -> Build:
        return Build()

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        op = given_op(problem)

        def array_of(name: str) -> Array:
            is_numpys = op.arguments.arrays[name].home == "numpy"
            return (
                buffers[name] if is_numpys or is_tensor(buffers[name]) else as_torch(buffers[name])
            )

        call = op.bound_to("baseline", array_of)
        if problem.masks:  # It is the dense routine, whose outputs need not lie as the kernel's do.
            return call
        return Storing(call, storing({name: buffers[name] for name in op.checked}))
