"""The one way to launch a build. The harness times what `bind` returns, and `load` calls it."""

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from orchestrator.ops.base import Array
from orchestrator.runtime.buffers import ALIGNMENT, OPERANDS, SCRATCH, Place
from orchestrator.runtime.build import Build, Launch
from orchestrator.runtime.calls import Call, OwnWorkspace
from orchestrator.runtime.hosts import Host, dtype_name, host_of
from orchestrator.util.errors import StageError, Status
from orchestrator.util.imports import with_tvm

Bases = Mapping[int, Array]  # The arrays that the buffers lie in, by `Place.base`.
Bind = Callable[[Bases], Call]
_GUARD, _GUARD_BYTES = 0x5A, 4096


class Launcher(ABC):
    """A build that is loaded on a device. It is not for two threads at once.

    `set_up` and `run` take the bases that are not `fixed`, and return the call that launches the
    kernels on them. That call holds until the next is asked for.
    """

    own_scratch_bytes: int | None = None  # Where the kernel says so, and not the manifest.

    def __init__(self, build: Build, places: Mapping[str, Place], fixed: Bases, host: Host) -> None:
        self._build, self._places, self._fixed, self._host = build, places, fixed, host
        self._binary = functools.cache(lambda name: self._load(name or build.manifest.binary))
        self.set_up = self._binder(build.manifest.setup) if build.manifest.setup else None
        self.run = self._binder(build.manifest.launches)

    @abstractmethod
    def _load(self, file: str) -> Any: ...

    @abstractmethod
    def _binder(self, launches: Sequence[Launch]) -> Bind: ...


def launcher_class(kind: str) -> type[Launcher]:
    """Each kind of runtime has a module beside this one."""
    name = f"{__package__}.{kind}"
    module = with_tvm(name) if kind == "tvm" else importlib.import_module(name)
    found: type[Launcher] = getattr(module, f"{kind.capitalize()}Launcher")
    return found


def bound_call(kind: str, build: Build, device: str, buffers: Mapping[str, Array]) -> Call:
    """Run the set-up on these buffers, and return the call on them."""
    host, fixed = host_of(device), dict(enumerate(buffers.values(), start=OPERANDS))
    places = {
        name: Place(base, 0, dtype_name(fixed[base]))
        for name, base in zip(buffers, fixed, strict=True)
    }
    launcher = launcher_class(kind)(build, places, fixed, host)
    if launcher.set_up:
        launcher.set_up({})()
    if (size := launcher.own_scratch_bytes) is None:
        return launcher.run({})
    memory = host.empty((size + 2 * _GUARD_BYTES + ALIGNMENT,), host.dtype("uint8"))
    start = _GUARD_BYTES + -host.address(memory) % ALIGNMENT
    memory[...] = _GUARD
    memory[start : start + size] = 0xFF  # All ones are NaN, so what isn't written first shows.

    def verify_guards() -> None:
        if any((zone != _GUARD).any() for zone in (memory[:start], memory[start + size :])):
            raise StageError(Status.WRONG_RESULT, "the kernel wrote outside its workspace")

    return OwnWorkspace(launcher.run({SCRATCH: memory[start:]}), verify_guards)
