"""`backend=template`: kernels in C++, CUDA or HIP, ours or a user's."""

import dataclasses
import glob
import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Annotated

from pydantic import Field, PrivateAttr

from orchestrator.backends.base import Candidate
from orchestrator.backends.compiler import Compiler
from orchestrator.backends.template import arguments, compilers, flags, headers
from orchestrator.backends.template.arguments import signature_of
from orchestrator.backends.template.compilers import LANGUAGES, Command
from orchestrator.backends.template.rendering import UserTemplate, render
from orchestrator.kernels.common.dtypes import not_on_a_cpu
from orchestrator.kernels.common.space import MOST_CONFIGS, Params, Space, Value
from orchestrator.kernels.masked_matmul import cpp as sddmm
from orchestrator.kernels.norm import cpp as rows
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Layout, Plan, Planner, Tiles
from orchestrator.runtime.build import Build, Runtime
from orchestrator.runtime.template import CALL_FILE
from orchestrator.util.devices import Device
from orchestrator.util.errors import UsageError
from orchestrator.util.working_dir import located

Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]  # It will stand in a comment.
# Each has `space`, `shortlist`, `choose` and `template`.
_SHIPPED: dict[str, ModuleType] = {"rows": rows, "masked_matmul": sddmm}
_TILE_SIZES = {"rows", "reg_rows", "span"}  # The plan of a mask reads these parameters.


class Template(Compiler):
    """A template gives a kernel and its host code, and we put a profiler around them."""

    path: str | None = None
    includes: list[Line] = Field(default_factory=list)
    flags: list[Line] = Field(default_factory=list)
    instances: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    axes: dict[str, Annotated[list[Value], Field(min_length=1)]] = Field({}, alias="space")
    compiler: Line | None = None
    _own: UserTemplate | None = PrivateAttr(None)
    # The includes and the flags, with absolute paths.
    _folders: tuple[str, ...] = PrivateAttr()
    _flags: tuple[str, ...] = PrivateAttr()
    _compilers: tuple[list[str], dict[str, str]] = PrivateAttr()  # Versions and environment.
    _unused: list[str] = PrivateAttr([])  # Parameters that neither Jinja nor the code has.

    def model_post_init(self, context: object) -> None:
        if self.path is not None:
            self._own = UserTemplate.read(self.path)
        elif self.instances or self.axes:
            raise UsageError(
                "backend.instances and backend.space need a template: set backend.path"
            )
        if math.prod(map(len, self._own_space().axes.values())) > MOST_CONFIGS:
            raise UsageError(f"backend.space has over {MOST_CONFIGS:,} configurations")
        folders = [os.path.abspath(os.path.expanduser(folder)) for folder in self.includes]
        for given, folder in zip(self.includes, folders, strict=True):
            if not os.path.isdir(folder):
                raise UsageError(f"backend.includes has {given}, which is not a folder")
        self._folders = tuple(dict.fromkeys(folders))
        self._flags = flags.absolute(self.flags, folders)
        versions = [compilers.version(one, self.compiler) for one in LANGUAGES.values()]
        self._compilers = versions, compilers.environment()
        if self._own:
            self._check_macros(self._own)

    def key_fields(self) -> dict[str, object]:
        """Headers count for each candidate that reads them, as its dependencies."""
        own = {"path": self._own, "includes": self._folders, "flags": self._flags}
        return super().key_fields() | own | {"compilers": self._compilers}

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        name, language = problem.op.name, LANGUAGES[device.kind]
        if not (signature := signature_of(problem)):
            return "templates take the dense ops, and an SDDMM with a mask and no shared operand"
        if reason := not_on_a_cpu(problem, device):
            return reason
        if reason := self._command(device).refusal():
            raise UsageError(f"backend: {reason}")
        if not self._own:
            if problem.op.family not in _SHIPPED:
                return f"no template for {name} is shipped: give yours as backend.path"
            return sddmm.unsupported(problem, device) if problem.masks else None
        found = re.search(r"\.(cpp|cu|hip)(\.\w+)?$", self._own.name)
        if found and found[1] != language.suffix:
            return f"{found.string} is not for device={device.kind}, which takes .{language.suffix}"
        first = self._chosen(problem, device, {})
        if not problem.masks:  # A fault in it is bad input, and this is the driver's moment.
            self._kernel(problem, device, first, {})
        defined = self._macros(problem, first)
        if unused := [name for name in self._unused if name in defined]:
            key = "instances" if unused == ["instance"] and self.instances else "space"
            raise UsageError(
                f"backend.{key} has {', '.join(unused)}, which {self._own.name} does not read "
                "through Jinja, and which appears neither in its code nor in its headers"
            )
        arguments.require_free(defined, signature)
        return None

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        shipped = None if self._own else _SHIPPED[problem.op.family]
        return shipped.space(problem, device, planner) if shipped else self._own_space()

    def shortlist(self, problem: Problem, device: Device, planner: Planner) -> list[Params]:
        if self._own:
            return self._own_space().spread()
        return list(_SHIPPED[problem.op.family].shortlist(problem, device, planner))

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
            | {"operands": problem.operands}
            | {"signature": signature, "tables": plan.tables, "command": command, "params": params}
            | {"kernel": self._kernel(problem, device, params, {**values, "tables": plan.tables})},
        )
        call = {"dimensions": signature.dimensions, "buffers": [*signature.sizes, *plan.tables]}
        recipe = command, call, list(self._macros(problem, params))
        toolchain, dependencies = self._toolchain(command), None
        if compilers.find(command.language, self.compiler):  # Else `compile` will say so.
            dependencies = headers.scan(_on_this_node(command), source)
        return Candidate(
            self, plan, source, params, device.arch, toolchain, None, recipe, dependencies
        )

    def compile(self, candidate: Candidate) -> Build:
        command, call, defined = candidate.recipe
        candidate.require_toolchain(self._toolchain(command))
        try:
            build = _on_this_node(command).build(candidate.source)
        finally:
            if candidate.dependencies:
                headers.require_unchanged(candidate.dependencies)
        arguments.require_kept(defined, build.files["compiler.log"].decode())
        return Build(build.manifest, build.files | {CALL_FILE: json.dumps(call).encode()})

    def tools(self, device: Device) -> tuple[str, ...]:
        return (f"{device.kind} compiler",)

    def paths(self) -> dict[Path, bool]:
        """The driver's files and folders that it reads, and whether each must reach the nodes."""
        named = flags.named(self._flags, "folder", "header", "file")
        static = (Path(path) for path in flags.libraries(self._flags) if path.endswith(".a"))
        named += [str(path) for path in static if not path.with_suffix(".so").exists()]
        forced = map(glob.escape, flags.named(self._flags, "header", "file"))
        named += [path for path, _ in self._headers(*forced)]  # Some lie outside the folders.
        own = (path for path in named if os.path.isabs(path) and not headers.is_system(path))
        optional = {Path(path): False for path in own if os.path.exists(path)}
        return optional | {Path(folder): True for folder in self._folders}

    def runtime(self, device: Device) -> Runtime:
        command = dataclasses.replace(self._command(device), flags=self._flags)
        return Runtime("template", command.words, self._folders)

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
        kernel = f'#line 1 {name}\n{text.rstrip()}\n#line 1 "the profiler"\n'
        return arguments.around(kernel, self._macros(problem, params))

    def _macros(self, problem: Problem, params: Params) -> Params:
        if not self._own:
            return {}
        read = _TILE_SIZES.union(self._own.variables) if problem.masks else self._own.variables
        return {name: value for name, value in params.items() if name not in read}

    def _check_macros(self, own: UserTemplate) -> None:
        axes = self._own_space().axes
        defined = {name: values for name, values in axes.items() if name not in own.variables}
        arguments.require_definable(defined)
        # The headers of a folder that only the nodes have are not known.
        if all(map(os.path.isdir, flags.named(self._flags, "folder"))):
            reached = (code for _, code in self._headers())
            codes = itertools.chain([own.code, *self._texts()], reached)
            self._unused = arguments.unused(defined, codes)

    def _texts(self) -> list[str]:
        """Values and definitions, which may name macros and headers."""
        values = (value for axis in self._own_space().axes.values() for value in axis)
        defines = (flag.partition("=")[2] for flag in self._flags if flag.startswith("-D"))
        return [text for text in (*values, *defines) if isinstance(text, str)]

    def _headers(self, *further: str) -> Iterator[tuple[str, str]]:
        """The path and code of each of the user's headers that some configuration may include."""
        texts = self._texts()
        names = [*texts, *headers.quoted_names("\n".join(texts))]
        patterns = [*further, *map(glob.escape, names)]
        patterns += self._own.header_patterns(self._own_space().axes) if self._own else []
        folders = [*self._folders, *compilers.header_folders(self._flags)]
        return headers.reached(patterns, folders)

    def _command(self, device: Device) -> Command:
        words = *(f"-I{folder}" for folder in self._folders), *self._flags
        return Command(LANGUAGES[device.kind], self.compiler, device.arch, words)

    def _toolchain(self, command: Command) -> dict[str, str]:
        """As this node has it."""
        return {"compiler": compilers.version(command.language, self.compiler)}


def _on_this_node(command: Command) -> Command:
    """With the copies of the driver's files that have travelled here."""
    libraries = [located(path) for path in flags.libraries(command.flags) if located(path) != path]
    words = flags.mapped(command.flags, lambda kind, path: located(path))
    folders = (f"-L{os.path.dirname(path)}" for path in libraries)
    return dataclasses.replace(command, flags=(*folders, *words))


def _values(problem: Problem, device: Device) -> dict[str, object]:
    return {"op": problem.op, "dtype": problem.dtype, "language": LANGUAGES[device.kind].suffix}
