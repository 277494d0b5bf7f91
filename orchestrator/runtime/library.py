"""Calls a user's C or C++ kernel, through the one function that its library exports."""

import ctypes
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.runtime.build import Launch
from orchestrator.runtime.launcher import Bases, Bind, Call, Launcher

# It takes 64 bits for each argument, of which a narrow one has the lowest.
ENTRY = "kernelsweep_call"
ASSEMBLY_FILE = "kernel.s"


def loaded_library(content: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        path.write_bytes(content)
        return ctypes.CDLL(str(path))


class LibraryLauncher(Launcher):
    """A call is one launch."""

    def _load(self, file: str) -> Any:
        return loaded_library(self._build.files[file])

    def _binder(self, launches: Sequence[Launch]) -> Bind:
        (launch,), address = launches, self._host.address
        slots, open_slots = (ctypes.c_uint64 * len(launch.args))(), []
        for slot, name in enumerate(launch.args):
            if name in launch.scalars:
                slots[slot] = launch.slot(name)
            elif (base := self._places[name].base) in self._fixed:
                slots[slot] = address(self._fixed[base])
            else:
                open_slots.append((slot, base))
        function = getattr(self._binary(launch.binary), launch.kernel)
        function.restype = None
        call = functools.partial(function, slots)

        def bind(bases: Bases) -> Call:
            for slot, base in open_slots:
                slots[slot] = address(bases[base])
            return call

        return bind
