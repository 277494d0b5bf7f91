"""Joins the builds of a candidate's parts into one. This compiles nothing."""

import dataclasses
from collections.abc import Mapping

from orchestrator.backends.base import Assembly
from orchestrator.runtime.build import Build, Launch, Manifest

# With more parts than this, each brings only its binary and its source.
_FEW_PARTS = 4
_SOURCES = (".py", ".cu", ".s")


def link(assembly: Assembly, builds: Mapping[str, Build]) -> Build:
    def launches(once: bool) -> tuple[Launch, ...]:
        return tuple(
            dataclasses.replace(
                launch,
                args=tuple(step.args.get(name, name) for name in launch.args),
                binary=f"{step.part}/{builds[step.part].manifest.binary}",
            )
            for step in assembly.steps
            if step.once == once
            for launch in builds[step.part].manifest.launches
        )

    manifests = {part: build.manifest for part, build in builds.items()}
    manifest = Manifest(
        launches=launches(once=False),
        resources={
            f"{part}/{kernel}": resources
            for part, own in manifests.items()
            for kernel, resources in own.resources.items()
        },
        setup=launches(once=True),
        workspace=assembly.workspace,
        compile_ms=sum(own.compile_ms for own in manifests.values()),
    )
    files = {
        f"{part}/{name}": content
        for part, build in builds.items()
        for name, content in build.files.items()
        if len(builds) <= _FEW_PARTS or name == build.manifest.binary or name.endswith(_SOURCES)
    }
    return Build(manifest, files)
