"""The back end of a user's C, C++ or CUDA file."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from orchestrator.backends.base import Assembly, Candidate
from orchestrator.backends.custom import signature
from orchestrator.backends.custom.base import OwnBackend, given_op
from orchestrator.backends.custom.builds import LANGUAGES, Recipe, linker_flags
from orchestrator.backends.custom.entry import LAUNCH_FUNCTIONS, entry_of, sources_of
from orchestrator.backends.custom.sources import substituted
from orchestrator.backends.custom.space import sides_of, value_of
from orchestrator.backends.limits import require_within
from orchestrator.backends.template import compilers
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

_MOST_SIDES = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64)}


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
        sources, compiler = sources_of(op), op.file.get("COMPILER")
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
            return f"{Path(sources_of(op).main).name} is for device={self.device_kind}"
        if device.kind == "cpu":
            for name in (name for name in LAUNCH_FUNCTIONS if callable(op.file.get(name))):
                raise op.file.error(f"{name} is for a GPU's kernel, and this one is for a CPU")
        for word in sources_of(op).flags if device.kind == "cuda" else ():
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
        sources, entry, known = sources_of(op), entry_of(op), op.launch_values() | params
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
        call = _Call(kernel, entry.parameters, op.arguments, launch)
        return partial(self._candidate_of, recipe, call, plan, params)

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
    require_within(needs, arch)
