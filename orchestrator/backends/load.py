"""Turns a build into a call."""

import functools
from types import ModuleType

from orchestrator.backends.base import Build, Call, in_order
from orchestrator.ops.base import Array


def load(runtime: ModuleType, build: Build, buffers: dict[str, Array]) -> Call:
    """Run its set-up, and bind its launches. `runtime` has a class `Binary`, and `wait`."""
    manifest = build.manifest
    binary = functools.cache(lambda name: runtime.Binary(name, build.files[name]))
    setup, calls = (
        [binary(launch.binary or manifest.binary).bind(launch, buffers) for launch in launches]
        for launches in (manifest.setup, manifest.launches)
    )
    in_order(setup)()
    runtime.wait()  # The binaries of the set-up are unloaded next.
    return in_order(calls)
