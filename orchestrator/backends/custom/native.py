"""The back end of a user's C, C++ or CUDA file."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from orchestrator.backends.base import Assembly, Candidate
from orchestrator.backends.custom import signature
from orchestrator.backends.custom.base import OwnBackend, given_op
from orchestrator.backends.custom.builds import LANGUAGES, Recipe, linker_flags
from orchestrator.backends.custom.sources import (
    Function,
    Sources,
    declared_name,
    functions_in,
    substituted,
)
from orchestrator.backends.custom.space import sides_of, space_of, takes_all, value_of
from orchestrator.backends.template import arguments, compilers, flags
from orchestrator.kernels.common.hopper import REGISTERS
from orchestrator.kernels.common.space import Params, ceil_div
from orchestrator.kernels.common.triton_recipe import shared_limit
from orchestrator.ops.base import Problem
from orchestrator.ops.custom.arguments import Arguments
from orchestrator.ops.custom.given import Given
from orchestrator.ops.custom.op import SOURCE_SUFFIXES
from orchestrator.ops.user import OwnKernel
from orchestrator.planning.planners import Plan
from orchestrator.runtime.build import Build, Launch, Runtime
from orchestrator.util.caches import per_sweep
from orchestrator.util.devices import Device, version
from orchestrator.util.errors import StageError, Status, UsageError

_LAUNCH_FUNCTIONS = "grid", "block", "shared_memory"
_MOST_SIDES = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64)}


class _Entry(NamedTuple):
    """What the text of the sources says of the kernel."""

    name: str  # Parameters may stand among its template's arguments.
    parameters: tuple[str, ...]  # Their names, where they are known.
    macros: frozenset[str]


@dataclasses.dataclass(frozen=True)
class _Call:
    """How a binary is launched for one problem, apart from what its signature decides."""

    kernel: str
    parameters: tuple[str, ...]
    arguments: Arguments
    launch: Launch

    @property
    def key(self) -> object:
        return list(self.arguments.described().items()), self.launch


class Native(OwnBackend):
    """A binary depends on the macros alone, so other sizes and thread blocks share it."""

    language: str
    compiler: str | None
    sources_key: str
    compilers: dict[str, str]  # As the driver has them.
    link: tuple[str, ...]

    @staticmethod
    def of(op: OwnKernel) -> "Native":
        sources, compiler = _sources(op), op.file.get("COMPILER")
        language = SOURCE_SUFFIXES[Path(sources.main).suffix]
        return Native(
            language=language,
            compiler=compiler and os.fspath(compiler),
            sources_key=sources.key,
            compilers=_toolchain(language, compiler),
            link=linker_flags(sources),
        )

    @property
    def device_kind(self) -> str:
        return "cuda" if self.language == "cuda" else "cpu"

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        op = given_op(problem)
        if device.kind != self.device_kind:
            return f"{Path(_sources(op).main).name} is for device={self.device_kind}"
        if device.kind == "cpu":
            for name in (name for name in _LAUNCH_FUNCTIONS if callable(op.file.get(name))):
                raise op.file.error(f"{name} is for a GPU's kernel, and this one is for a CPU")
        for word in _sources(op).flags if device.kind == "cuda" else ():
            if reason := compilers.refusal(LANGUAGES["cuda"], word):
                raise op.file.error(reason)
        return super().unsupported(problem, device)

    def compile(self, candidate: Candidate) -> Build:
        candidate.require_toolchain(self.toolchain(candidate.arch))
        build: Build = candidate.recipe.build()
        return build

    def linked(self, candidate: Candidate, builds: Mapping[str, Build]) -> Build:
        (build,), call = builds.values(), candidate.recipe
        manifest, arguments = build.manifest, call.arguments
        binary, (entry,) = build.files[manifest.binary], manifest.launches
        launch = dataclasses.replace(
            call.launch,
            kernel=entry.kernel,
            args=tuple(arguments.buffer_of(name) or name for name in arguments.passed),
            scalars=signature.scalars_for(binary, call.kernel, call.parameters, arguments),
        )
        used = {name: own for name, own in manifest.resources.items() if name == entry.kernel}
        if self.language == "cuda":
            _require_room(launch, used[entry.kernel], candidate.arch)
        return Build(dataclasses.replace(manifest, launches=(launch,), resources=used), build.files)

    def toolchain(self, arch: str) -> dict[str, str]:
        return _toolchain(self.language, self.compiler)

    def tools(self, device: Device) -> tuple[str, ...]:
        return f"{device.kind} compiler", *["nvidia-cuda-nvrtc"] * (device.kind == "cuda")

    def runtime(self, device: Device) -> Runtime:
        if self.language == "cuda":
            return Runtime("cubin")
        return Runtime(
            "library", (compilers.name_of(LANGUAGES[self.language], self.compiler), *self.link)
        )

    def _generator(
        self, op: Given, device: Device, plan: Plan, params: Params
    ) -> Callable[[], Candidate]:
        sources, entry, known = _sources(op), _entry(op), op.launch_values() | params
        values = {name: int(v) if isinstance(v, bool) else v for name, v in params.items()}
        macros = {name: value for name, value in values.items() if name in entry.macros}
        kernel, launch = substituted(entry.name, values), Launch("", ())
        if self.language == "cuda":
            grid, block = (sides_of(op.file, name, known) for name in ("grid", "block"))
            shared = value_of(op.file, "shared_memory", known) or 0
            if not hasattr(shared, "__index__") or shared < 0:
                raise op.file.error(
                    f"shared_memory should give a number of bytes, and gave {shared!r}"
                )
            launch = Launch("", (), grid, block, int(shared))
        recipe = Recipe(self.language, self.compiler, sources, kernel, macros, device.arch)
        return partial(
            self._candidate_of,
            recipe,
            _Call(kernel, entry.parameters, op.arguments, launch),
            plan,
            params,
        )

    def _candidate_of(self, recipe: Recipe, call: _Call, plan: Plan, params: Params) -> Candidate:
        """On a builder, whose compiler and system headers count."""
        how, read = (recipe.arch, self.toolchain(recipe.arch)), None
        if self.language != "cuda":
            read = recipe.dependencies()
        part = Candidate(self, plan, "", {}, *how, None, recipe, read)
        assembly = Assembly({call.kernel: part}, (), {})
        return Candidate(self, plan, "", params, *how, assembly, call, read)


def _toolchain(language: str, compiler: str | None) -> dict[str, str]:
    found = {"compiler": compilers.version(LANGUAGES[language], compiler)}
    packages = "nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cuda-cccl"
    return (
        found | compilers.environment() | {n: _version(n) for n in packages if language == "cuda"}
    )


_version = per_sweep(version)


def _sources(op: OwnKernel) -> Sources:
    """A relative path counts from the folder of the file that names it."""
    given, file = os.fspath(op.file.get("kernel")), op.file
    if Path(given).suffix not in SOURCE_SUFFIXES:
        endings = ", ".join(SOURCE_SUFFIXES)
        raise file.error(f"kernel should be the path of a file that ends in {endings}")
    folder = Path(op.path).expanduser().parent
    path = os.path.abspath(folder / Path(given).expanduser())
    if re.search(r"[>\x00-\x1f]", os.path.basename(path)):
        raise file.error(f"an #include can't name {path!r}: rename it")
    space = file.get("SPACE") or {}
    axes = space.values() if isinstance(space, dict) else ()
    texts = [
        v for axis in axes if isinstance(axis, list | tuple) for v in axis if isinstance(v, str)
    ]
    words = [words] if isinstance(words := file.get("FLAGS") or (), str) else words
    if not (isinstance(words, list | tuple) and all(isinstance(word, str) for word in words)):
        raise file.error(f"FLAGS should be a list of texts, and is {words!r}")

    def beside(kind: flags.Kind, place: str) -> str:
        return str(folder / place) if kind != "library" and (folder / place).exists() else place

    return Sources.read(path, flags.mapped(words, beside), tuple(texts))


@per_sweep
def _entry(op: Given) -> _Entry:
    sources, file, axes = _sources(op), op.file, space_of(op).axes
    try:
        arguments.require_definable(axes, "SPACE")
    except UsageError as error:
        raise file.error(str(error)) from None
    name = file.get("NAME") or _only_kernel(op, sources)
    if not isinstance(name, str) or not (
        bare := re.fullmatch(r"(?:\w+::)*(\w+)(<[^;{}\n]*>)?", name)
    ):
        raise file.error(f"NAME should be a function's name, and is {name!r}")
    if arguments.unused([bare[1]], sources.codes()):
        raise file.error(f"{Path(sources.main).name} has no {bare[1]}{_choices(sources)}")
    found = [one for code in sources.codes() for one in functions_in(code, bare[1])]
    template = found[0].template if found else []
    if template and not bare[2]:
        name += f"<{', '.join(_template_arguments(op, found[0]))}>"
    defines = (word.partition("=")[2] for word in sources.flags if word.startswith("-D"))
    texts = [*defines, *(v for values in axes.values() for v in values if isinstance(v, str))]
    unused = arguments.unused(axes, [*texts, *sources.codes()])
    functions = [one for one in _LAUNCH_FUNCTIONS if callable(file.get(one))]
    takes = {
        parameter.name: parameter for one in functions for parameter in file.takes(one).values()
    }
    gets_all = any(takes_all(file, one, {*axes, *op.launch_values()}) for one in functions)
    if not (gets_all or any(one.kind is one.VAR_KEYWORD for one in takes.values())):
        for idle in arguments.unused(unused, [name, *takes]):
            raise file.error(f"SPACE has {idle}, which neither the code nor its launch uses")
    # As a macro, it would break the template's declaration.
    macros = axes.keys() - unused - set(map(declared_name, template))
    names = tuple(map(declared_name, found[0].parameters)) if len(found) == 1 else ()
    return _Entry(name, names, frozenset(macros))


def _template_arguments(op: Given, function: Function) -> list[str]:
    """The parameters of the same names. Those at the end may have defaults."""
    axes, declared = space_of(op).axes, list(function.template)
    while declared and "=" in declared[-1] and declared_name(declared[-1]) not in axes:
        declared.pop()
    names = list(map(declared_name, declared))
    for missing in (name for name in names if name not in axes):
        example = f"{function.name}<{', '.join(names)}>"
        raise op.file.error(
            f"the template of {function.name} takes {missing}, which is not in SPACE: "
            f"give NAME as {example}, with a value in its place"
        )
    return names


def _kernels_in(sources: Sources) -> list[str]:
    is_cuda = sources.main.endswith(".cu")
    found = functions_in(next(sources.codes()))
    return list(dict.fromkeys(f.name for f in found if f.is_global == is_cuda and f.name != "main"))


def _choices(sources: Sources) -> str:
    return f". It has {', '.join(names)}" if (names := _kernels_in(sources)) else ""


def _only_kernel(op: Given, sources: Sources) -> str:
    """Or else the one that is named as its file is."""
    names, path = _kernels_in(sources), Path(sources.main)
    if len(names) != 1 and path.stem not in names:
        raise op.file.error(
            f"NAME should say which function of {path.name} to tune{_choices(sources)}"
        )
    return path.stem if path.stem in names else names[0]


def _require_room(launch: Launch, used: Mapping[str, int], arch: str) -> None:
    """A launch that fails would cost the measuring process."""
    assert launch.block
    threads = math.prod(launch.block)
    # Each quarter of a multiprocessor has its own registers, and gives them out in eights.
    registers = ceil_div(threads, 128) * 128 * ceil_div(used["registers"], 8) * 8
    shared = used["shared_bytes"] + launch.dynamic_shared_bytes
    needs = [
        (threads, 1024, "threads in a block"),
        (registers, REGISTERS, "registers for a block"),
        (shared, shared_limit(arch), "bytes of shared memory"),
    ]
    for name, limits in _MOST_SIDES.items():
        sides = zip(getattr(launch, name), limits, "xyz", strict=True)
        needs += [(side, limit, f"along {axis} of the {name}") for side, limit, axis in sides]
    for needed, limit, what in needs:
        if needed > limit:
            message = f"it needs {needed:,} {what}, and {arch} has {limit:,}"
            raise StageError(Status.UNSUPPORTED, message)
