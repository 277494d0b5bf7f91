import dataclasses
import importlib
import json
import math
import os
import re
from pathlib import Path
from types import ModuleType
from typing import Annotated

from pydantic import Field, PrivateAttr

from orchestrator.backends.base import (
    SUMMARY_FILE,
    Backend,
    Build,
    Call,
    Candidate,
    Params,
    Runtime,
    Space,
    Tried,
    Value,
)
from orchestrator.backends.dtypes import not_on_a_cpu
from orchestrator.backends.template import compilers, library
from orchestrator.backends.template.compilers import LANGUAGES, Command
from orchestrator.backends.template.kernels import rows, sddmm
from orchestrator.backends.template.library import CALL_FILE
from orchestrator.backends.template.rendering import UserTemplate, headers_digest, render
from orchestrator.backends.template.signatures import Signature, signature_of
from orchestrator.devices import Device
from orchestrator.errors import UsageError
from orchestrator.ops.base import Array, Problem
from orchestrator.parcel import located
from orchestrator.planning.base import Layout, Plan, Planner
from orchestrator.planning.planners import Tiles

FORMAT = 1  # Of the summary.
Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]  # It will stand in a comment.
# Each has `unsupported`, `space`, `shortlist`, `choose` and `template`.
_SHIPPED: dict[str, ModuleType] = {"rows": rows, "masked_matmul": sddmm}
_MOST_CONFIGS = 10**6


class Template(Backend):
    """A template gives a kernel and its host code, and we put a profiler around them."""

    path: str | None = None
    includes: list[Line] = Field(default_factory=list)
    flags: list[Line] = Field(default_factory=list)
    instances: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    axes: dict[str, Annotated[list[Value], Field(min_length=1)]] = Field({}, alias="space")
    compiler: Line | None = None
    _own: UserTemplate | None = PrivateAttr(None)
    _folders: dict[str, str] = PrivateAttr()  # The includes, with the digests of their headers.
    _versions: list[str] = PrivateAttr()

    def model_post_init(self, context: object) -> None:
        if self.path is not None:
            self._own = UserTemplate.read(self.path)
        elif self.instances or self.axes:
            raise UsageError(
                "backend.instances and backend.space need a template: set backend.path"
            )
        if math.prod(map(len, self._own_space().axes.values())) > _MOST_CONFIGS:
            raise UsageError(f"backend.space has over {_MOST_CONFIGS:,} configurations")
        folders = [os.path.abspath(os.path.expanduser(folder)) for folder in self.includes]
        for given, folder in zip(self.includes, folders, strict=True):
            if not os.path.isdir(folder):
                raise UsageError(f"backend.includes has {given}, which is not a folder")
        self._folders = {folder: headers_digest(folder) for folder in folders}
        self._versions = [compilers.version(one, self.compiler) for one in LANGUAGES.values()]

    def files(self) -> list[Path]:
        return [*super().files(), Path(__file__).parent]

    def essence(self) -> dict[str, object]:
        own = {"path": self._own, "includes": self._folders, "compilers": self._versions}
        return super().essence() | own

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        name, language = problem.op.name, LANGUAGES[device.kind]
        if not signature_of(problem):
            return "templates take the dense ops, and an SDDMM with a mask and no shared operand"
        if reason := not_on_a_cpu(problem, device):
            return reason
        if reason := self._command(device).refusal():
            raise UsageError(f"backend: {reason}")
        if not self._own:
            if problem.op.family not in _SHIPPED:
                return f"no template for {name} is shipped: give yours as backend.path"
            shipped: str | None = _SHIPPED[problem.op.family].unsupported(problem, device)
            return shipped
        found = re.search(r"\.(cpp|cu|hip)(\.\w+)?$", self._own.name)
        if found and found[1] != language.suffix:
            return (
                f"{self._own.name} is not for device={device.kind}, which takes .{language.suffix}"
            )
        if not problem.masks:  # A fault in it is bad input, and this is the driver's moment.
            self._kernel(problem, device, self._chosen(problem, device, {}), {})
        return None

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        if not isinstance(planner, Tiles):
            return "backend template has no plan of boxes: use plan=tiles"
        return None

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        return (
            self._own_space() if self._own else _SHIPPED[problem.op.family].space(problem, device)
        )

    def shortlist(self, problem: Problem, device: Device, planner: Planner) -> list[Params]:
        if self._own:
            return self._own_space().spread()
        return list(_SHIPPED[problem.op.family].shortlist(problem, device))

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        assert isinstance(planner, Tiles)
        params = self._chosen(problem, device, params)
        plan, values = Plan(planner.name, Layout.MATRIX), dict[str, int]()
        if problem.masks:
            plan, values = sddmm.tiled(problem, planner, params)
        signature, command = signature_of(problem, values.get("blocks", 0)), self._command(device)
        assert signature
        source = render(
            "profiler",
            _values(problem, device)
            | {"signature": signature, "tables": plan.tables, "command": command, "params": params}
            | {"kernel": self._kernel(problem, device, params, {**values, "tables": plan.tables})},
        )
        recipe = command, _call(signature, plan)
        return Candidate(
            self, plan, source, params, device.arch, self._toolchain(command), None, recipe
        )

    def compile(self, candidate: Candidate) -> Build:
        command, call = candidate.recipe
        candidate.require_toolchain(self._toolchain(command))
        build = self._command_here(command).build(candidate.source)
        return Build(build.manifest, build.files | {CALL_FILE: json.dumps(call).encode()})

    def handover(
        self, problem: Problem, build: Build, time_us: float | None, tried: Tried
    ) -> dict[str, bytes]:
        dimensions = json.loads(build.files[CALL_FILE])["dimensions"]
        summary = {"format_version": FORMAT, "time_us": time_us, "dimensions": dimensions}
        files = {name: text for name, text in build.files.items() if name.startswith("profiler.")}
        return files | {SUMMARY_FILE: json.dumps(summary, indent=1).encode()}

    def tools(self, device: Device) -> tuple[str, ...]:
        return (f"{device.kind} compiler",)

    def folders(self) -> dict[str, Path]:
        return {key: Path(folder) for folder, key in self._folders.items()}

    def runtime(self, device: Device) -> Runtime:
        command = dataclasses.replace(self._command(device), flags=tuple(self.flags))
        return Runtime("template", command.words, tuple(self._folders))

    def import_runtime(self, device: Device) -> None:
        if device.kind == "cuda":
            importlib.import_module("torch")

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        call = json.loads(build.files[CALL_FILE])
        arrays = [buffers[name] for name in call["buffers"]]
        content, dimensions = build.files[build.manifest.binary], list(call["dimensions"].values())
        return library.bind(content, dimensions, arrays, on_gpu=device.kind == "cuda")

    def _own_space(self) -> Space:
        return Space(({"instance": self.instances} if self.instances else {}) | self.axes)

    def _chosen(self, problem: Problem, device: Device, given: Params) -> Params:
        if self._own:
            return next(iter(self._own_space()), {}) | given
        chosen: Params = _SHIPPED[problem.op.family].choose(problem, device, given)
        return chosen

    def _kernel(
        self, problem: Problem, device: Device, params: Params, tiling: dict[str, object]
    ) -> str:
        values = _values(problem, device) | tiling
        if not self._own:
            template, further = _SHIPPED[problem.op.family].template(problem, device, params)
            return render(template, values | further | params)
        for name in sorted(values.keys() & params.keys()):
            raise UsageError(f"backend.space has {name}, which templates are given anyway")
        text, name = self._own.render(values | params), json.dumps(self._own.name)
        return f'#line 1 {name}\n{text.rstrip()}\n#line 1 "the profiler"\n'

    def _command(self, device: Device) -> Command:
        flags = *(f"-I{folder}" for folder in self._folders), *self.flags
        return Command(LANGUAGES[device.kind], self.compiler, device.arch, flags)

    def _command_here(self, command: Command) -> Command:
        """With the includes where this node has them."""
        flags = *(f"-I{folder}" for folder in self._located().values()), *self.flags
        return dataclasses.replace(command, flags=flags)

    def _located(self) -> dict[str, str]:
        return {folder: str(located(key, Path(folder))) for folder, key in self._folders.items()}

    def _toolchain(self, command: Command) -> dict[str, str]:
        """As this node has it."""
        headers = {folder: headers_digest(here) for folder, here in self._located().items()}
        return {"compiler": compilers.version(command.language, self.compiler), **headers}


def _values(problem: Problem, device: Device) -> dict[str, object]:
    return {"op": problem.op, "dtype": problem.dtype, "language": LANGUAGES[device.kind].suffix}


def _call(signature: Signature, plan: Plan) -> dict[str, object]:
    return {"dimensions": signature.dimensions, "buffers": [*signature.sizes, *plan.tables]}
