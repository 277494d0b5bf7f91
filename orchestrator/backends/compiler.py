"""What the back ends share that compile our kernels: TVM, Triton and the templates."""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping

from orchestrator.backends.base import Assembly, Backend, Candidate
from orchestrator.kernels.common.program import Kernel, Written
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.planners import Layout, OnDevice, Plan, Planner, Tiles
from orchestrator.runtime.build import Build, Launch, Manifest, Runtime
from orchestrator.runtime.launcher import Call, bound_call
from orchestrator.util.devices import Device


class Compiler(Backend):
    """A back end whose builds a `Runtime` launches, so that they can be loaded and exported."""

    reads = "kernels", "runtime"

    @abstractmethod
    def runtime(self, device: Device) -> Runtime: ...

    @abstractmethod
    def tools(self, device: Device) -> tuple[str, ...]:
        """The keys of `Machine.tools` that it builds with. Its builders all agree in these."""

    def toolchain(self, arch: str) -> dict[str, str]:
        """The versions and flags of what compiles its built-in kernels here."""
        return {}

    def part(self, kernel: Kernel, arch: str) -> Candidate:
        """One kernel, without a plan."""
        plan, how = Plan("part", Layout.MATRIX), (arch, self.toolchain(arch))
        return Candidate(self, plan, kernel.source, kernel.params, *how, recipe=kernel.recipe)

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        reason = f"backend {type(self).__name__.lower()} has no plan of boxes: use plan=tiles"
        return None if isinstance(planner, Tiles | OnDevice) else reason

    def linked(self, candidate: Candidate, builds: Mapping[str, Build]) -> Build:
        """An assembly's build, from those of its parts. This runs on the driver."""
        assert candidate.assembly
        return link(candidate.assembly, builds)

    def import_compiler(self, arch: str) -> None:
        """Do the slow imports of `compile`, so that they don't count as a kernel's build."""

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        return bound_call(self.runtime(device).kind, build, device.kind, buffers)

    def _candidate(self, written: Written, arch: str) -> Candidate:
        """A program of several kernels becomes an assembly."""
        plan, program, params = written
        renames = any(arg != to for step in program.steps for arg, to in step.args.items())
        if len(program.steps) == 1 and not (program.spans or renames or program.steps[0].blocks):
            one = self.part(program.kernels[program.steps[0].part], arch)
            return dataclasses.replace(one, plan=plan, params=params)
        parts = {name: self.part(kernel, arch) for name, kernel in program.kernels.items()}
        assembly = Assembly(parts, tuple(program.steps), program.spans)
        return Candidate(self, plan, "", params, arch, self.toolchain(arch), assembly)


def compiled(candidate: Candidate) -> Build:
    """Builds it in this process and without the cache, whether it is one kernel or an assembly."""
    if not candidate.assembly:
        return candidate.backend.compile(candidate)
    assert isinstance(candidate.backend, Compiler)
    parts = candidate.assembly.parts
    return candidate.backend.linked(candidate, {name: compiled(one) for name, one in parts.items()})


# With more parts than this, each brings only its binary and its source.
_FEW_PARTS = 4
_SOURCES = (".py", ".cu", ".s")


def link(assembly: Assembly, builds: Mapping[str, Build]) -> Build:
    def path(part: str, name: str) -> str:
        return f"{part}/{name}" if len(builds) > 1 else name

    def launches(once: bool) -> tuple[Launch, ...]:
        return tuple(
            dataclasses.replace(
                (launch.sized(step.blocks, step.scalars) if step.blocks else launch).renamed(
                    step.args
                ),
                binary=path(step.part, builds[step.part].manifest.binary),
            )
            for step in assembly.steps
            if step.once == once
            for launch in builds[step.part].manifest.launches
        )

    manifests = {part: build.manifest for part, build in builds.items()}
    manifest = Manifest(
        launches=launches(once=False),
        resources={
            path(part, kernel): resources
            for part, own in manifests.items()
            for kernel, resources in own.resources.items()
        },
        setup=launches(once=True),
        workspace=assembly.workspace,
        compile_ms=sum(own.compile_ms for own in manifests.values()),
    )
    files = {
        path(part, name): content
        for part, build in builds.items()
        for name, content in build.files.items()
        if len(builds) <= _FEW_PARTS or name == build.manifest.binary or name.endswith(_SOURCES)
    }
    return Build(manifest, files)
