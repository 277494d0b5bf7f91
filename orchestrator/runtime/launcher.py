"""Calls without arguments, and the one way to get such a call from a build.

The harness times what a `Launcher` returns, and a kernel from `load` calls it.
"""

import functools
import importlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.ops.base import Array
from orchestrator.runtime.buffers import ALIGNMENT, OPERANDS, SCRATCH, Place
from orchestrator.runtime.build import Build, Launch
from orchestrator.runtime.hosts import Host, host_of
from orchestrator.util.arrays import dtype_name
from orchestrator.util.errors import StageError, Status
from orchestrator.util.imports import with_tvm

Call = Callable[[], object]


def in_order(calls: Sequence[Call], alive: object = None) -> Call:
    """`alive` holds the memory of calls that have only its addresses."""

    def call(alive: object = alive) -> None:
        for one in calls:
            one()

    return calls[0] if len(calls) == 1 and alive is None else call


@dataclass(frozen=True)
class _Wrapped:
    call: Callable[[], Any]

    def __call__(self) -> object:
        return self.call()


@dataclass(frozen=True)
class Returning(_Wrapped):
    """A call that allocates its own outputs. Copying them to the harness's is not its work.

    It returns an array, a list of that array's matrices, or a tuple or dict of several outputs.
    """

    arrange: Callable[[Any], Any] = lambda value: value  # Untimed, on what the call returns.
    renew: Call = lambda: None  # Untimed, on new inputs. A backward pass runs its forward pass.

    def copied_into(self, outputs: dict[str, Array]) -> Call:
        def call() -> None:
            self.renew()
            value = self.arrange(self.call())
            if isinstance(value, dict):
                value = tuple(map(value.get, outputs))
            values = value if isinstance(value, tuple) else (value,)
            for name, given in itertools.zip_longest(outputs, values[: len(outputs)]):
                for at, part in enumerate(given) if isinstance(given, list) else [(..., given)]:
                    _copy(part, outputs[name][at], name)

        return call


def _copy(given: Any, target: Array, name: str) -> None:
    shape = getattr(given, "shape", None)
    if shape is None or math.prod(shape) != math.prod(target.shape):
        what = type(given).__name__ if shape is None else tuple(shape)
        message = f"it returned {what} for {name}, which has {math.prod(target.shape)} elements"
        raise StageError(Status.WRONG_RESULT, message)
    target[...] = (given.detach() if hasattr(given, "detach") else given).reshape(target.shape)


@dataclass(frozen=True)
class Storing(_Wrapped):
    """A call that may write its outputs, or return them. Storing them is not its work."""

    store: Callable[[Any], None]

    def whole(self) -> None:
        self.store(self.call())


@dataclass(frozen=True)
class Restoring(_Wrapped):
    """A call that updates an output. The timer restores that before each call, untimed."""

    restore: Call


@dataclass(frozen=True)
class OwnWorkspace(_Wrapped):
    """A call whose back end has allocated its workspace, because only the kernel knows the size."""

    verify_guards: Callable[[], None]  # Raises if the kernel has written outside of it.


Bases = Mapping[int, Array]  # The arrays that the buffers lie in, by `Place.base`.
Bind = Callable[[Bases], Call]
# Launches so many thread blocks, with a number or an address for each argument.
AnySize = Callable[[int, Mapping[str, Any]], None]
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

    @classmethod
    def for_any_size(cls, build: Build, host: Host) -> AnySize:
        """For a build of one kernel, which gets its sizes at each call. Any thread may call it."""
        (launch,), manifest = build.manifest.launches, replace(build.manifest, launches=())
        return cls(Build(manifest, build.files), {}, {}, host)._any_size(launch)

    def _any_size(self, launch: Launch) -> AnySize:
        raise NotImplementedError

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
    bases = enumerate(buffers, start=OPERANDS)
    places = {name: Place(base, 0, dtype_name(buffers[name])) for base, name in bases}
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
