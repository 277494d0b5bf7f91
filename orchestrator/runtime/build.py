"""A compiled kernel: its files, and the manifest that says how to launch them."""

from dataclasses import dataclass, field
from typing import Literal

from orchestrator.runtime import scalars


@dataclass(frozen=True)
class Span:
    """A buffer inside the workspace, in bytes. Spans may lie inside each other."""

    start: int
    size: int


@dataclass(frozen=True)
class Launch:
    """One start of one kernel."""

    kernel: str
    args: tuple[str, ...]  # Names of buffers and of scalars.
    grid: tuple[int, int, int] | None = None  # A CPU kernel has no grid and no block.
    block: tuple[int, int, int] | None = None
    dynamic_shared_bytes: int = 0
    binary: str = ""  # The file that has the kernel, if not the manifest's.
    # One of `scalars.TYPES` and a value, as text because JSON has no infinity.
    scalars: dict[str, tuple[str, str]] = field(default_factory=dict)
    shapes: tuple[tuple[int, ...], ...] = ()  # Of the arguments, where the kernel checks them.

    def slot(self, name: str) -> int:
        """A scalar as 64 bits, of which a narrow one takes the lowest."""
        return scalars.bits(*self.scalars[name])


@dataclass(frozen=True)
class Manifest:
    """How to launch a build. It is stored as launch.json."""

    binary: str = ""  # The file to load.
    launches: tuple[Launch, ...] = ()  # One call runs these in order.
    # For each kernel: registers, spills and shared memory.
    resources: dict[str, dict[str, int]] = field(default_factory=dict)
    setup: tuple[Launch, ...] = ()  # These run once, before the first call.
    workspace: dict[str, Span] = field(default_factory=dict)
    compile_ms: float = 0.0


@dataclass(frozen=True)
class Build:
    """All that passes from compile to measure."""

    manifest: Manifest = Manifest()
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Runtime:
    """How a build is called without its back end, by `orchestrator.load` and in an export."""

    kind: Literal["cubin", "tvm", "template", "interpreter"]
    command: tuple[str, ...] = ()  # A template's compiler and arguments.
    includes: tuple[str, ...] = ()  # The folders of its headers.
