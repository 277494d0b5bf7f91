"""Loads a template's library, and calls it through the two functions that every profiler has."""

import ctypes
import json
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.runtime.buffers import SCRATCH
from orchestrator.runtime.build import Launch
from orchestrator.runtime.launcher import Bases, Bind, Call, Launcher
from orchestrator.runtime.library import loaded_library
from orchestrator.util.errors import StageError, Status

CALL_FILE = "call.json"  # Its dimensions, and its buffers in order.
_UNSUPPORTED = 2  # The code of a REQUIRE that has failed.


class TemplateLauncher(Launcher):
    """The library launches its own kernels, so its manifest lists none."""

    def _load(self, file: str) -> Any:
        return loaded_library(self._build.files[file])

    def _binder(self, launches: Sequence[Launch]) -> Bind:
        library, host, fixed = self._binary(""), self._host, self._fixed
        described = json.loads(self._build.files[CALL_FILE])
        places = [self._places[name] for name in described["buffers"]]
        sides = (ctypes.c_int64 * len(described["dimensions"]))(*described["dimensions"].values())
        message, needed = ctypes.create_string_buffer(1024), ctypes.c_size_t()
        # The buffers, and then the workspace. One that has no address yet borrows another's.
        stand_in = next(iter(fixed.values()))
        addresses = (host.address(fixed.get(p.base, stand_in)) + p.offset for p in places)
        pointers = (ctypes.c_void_p * (len(places) + 1))(*addresses)

        def invoke(function: Callable[..., int], argument: object) -> None:
            if code := function(sides, pointers, argument, message):
                status = Status.UNSUPPORTED if code == _UNSUPPORTED else Status.RUNTIME_ERROR
                raise StageError(status, message.value.decode(errors="replace"))

        invoke(library.kernelsweep_workspace, ctypes.byref(needed))
        self.own_scratch_bytes = needed.value
        open_slots = [(slot, p.base) for slot, p in enumerate(places) if p.base not in fixed]
        open_slots += [(len(places), SCRATCH)]

        def bind(bases: Bases) -> Call:
            for slot, base in open_slots:
                if base in bases:
                    pointers[slot] = host.address(bases[base])

            def call(alive: object = (bases, self)) -> None:  # It has only their addresses.
                invoke(library.kernelsweep_launch, ctypes.c_void_p(host.stream()))

            return call

        return bind
