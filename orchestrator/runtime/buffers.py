"""Where each buffer of a package's launches lies.

The harness has one workspace. A caller has two, so that calls can share what the set-up made of a
static operand and still run at the same time.
"""

from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.planning.copies import padded
from orchestrator.runtime.build import Manifest, Span
from orchestrator.runtime.package import Package

# A call's bases are these three, and then its operands.
TABLES, PREPARED, SCRATCH, OPERANDS = range(4)
ALIGNMENT = 256


class Place(NamedTuple):
    """Where a buffer starts inside one of a call's bases, in bytes."""

    base: int
    offset: int
    dtype: str


@dataclass(frozen=True)
class BufferLayout:
    """Each buffer's place, with the content of the tables and the sizes of both workspaces."""

    places: dict[str, Place]
    tables: bytes
    prepared_bytes: int
    scratch_bytes: int


def buffer_layout(package: Package) -> BufferLayout:
    places = {
        operand.buffer: Place(OPERANDS + index, 0, operand.dtype)
        for index, operand in enumerate(package.signature.operands)
    }
    tables = bytearray()
    for name, table in package.tables.items():
        places[name] = Place(TABLES, len(tables), table.dtype.name)
        tables += table.tobytes().ljust(padded(table.nbytes, ALIGNMENT), b"\0")
    spans, sizes = _split(package.build.manifest)
    return BufferLayout(places | spans, bytes(tables), sizes[PREPARED], sizes[SCRATCH])


def _split(manifest: Manifest) -> tuple[dict[str, Place], dict[int, int]]:
    """Spans that lie inside each other move together."""
    set_up = {name for launch in manifest.setup for name in launch.buffers}
    groups: list[tuple[Span, dict[str, Span]]] = []
    for name, span in sorted(manifest.workspace.items(), key=lambda e: (e[1].start, -e[1].size)):
        if not groups or span.start + span.size > groups[-1][0].start + groups[-1][0].size:
            groups.append((span, {}))
        groups[-1][1][name] = span
    places, sizes = {}, {PREPARED: 0, SCRATCH: 0}
    for outer, members in groups:
        base = PREPARED if any(members[n].size for n in set_up & members.keys()) else SCRATCH
        for name, span in members.items():  # On a CPU they hold float32, and a GPU doesn't ask.
            places[name] = Place(base, sizes[base] + span.start - outer.start, "float32")
        sizes[base] += padded(outer.size, ALIGNMENT)
    return places, sizes
