"""A compiled kernel: its files, and the manifest that says how to launch them."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, SupportsIndex

from orchestrator.ops.base import ITEM_BYTES
from orchestrator.runtime import scalars


@dataclass(frozen=True)
class Span:
    """A buffer inside the workspace, in bytes. Spans may lie inside each other."""

    start: int
    size: int


@dataclass(frozen=True)
class TensorMap:
    """An argument that describes a buffer to TMA, with the fields of cuTensorMapEncodeTiled.

    In a kernel for any size, a size or a stride may be the name of a scalar, which counts elements.
    """

    buffer: str
    dtype: str
    sizes: tuple[int | str, ...]  # Innermost first.
    strides: tuple[int | str, ...]  # In bytes, of all axes but the innermost.
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    # The values of the driver's enums.
    interleave: int
    swizzle: int
    l2_promotion: int
    oob_fill: int

    @property
    def scalars(self) -> tuple[str, ...]:
        return tuple(name for name in (*self.sizes, *self.strides) if isinstance(name, str))

    def sized(self, values: Mapping[str, float]) -> "TensorMap":
        def numbers(given: tuple[int | str, ...], factor: int) -> tuple[int, ...]:
            return tuple(int(values[x]) * factor if isinstance(x, str) else x for x in given)

        item_bytes = ITEM_BYTES[self.dtype]
        return replace(
            self, sizes=numbers(self.sizes, 1), strides=numbers(self.strides, item_bytes)
        )


@dataclass(frozen=True)
class Launch:
    """One start of one kernel."""

    kernel: str
    args: tuple[str, ...]  # Names of buffers, scalars and tensor maps.
    grid: tuple[int, int, int] | None = None  # A CPU kernel has no grid and no block.
    block: tuple[int, int, int] | None = None
    dynamic_shared_bytes: int = 0
    binary: str = ""  # The file that has the kernel, if not the manifest's.
    # One of `scalars.TYPES` and a value, as text because JSON has no infinity.
    scalars: dict[str, tuple[str, str]] = field(default_factory=dict)
    shapes: tuple[tuple[int, ...], ...] = ()  # Of the arguments, unless they are mere addresses.
    cluster: tuple[int, int, int] | None = None  # The thread blocks of one cluster.
    tensor_maps: dict[str, TensorMap] = field(default_factory=dict)

    @property
    def buffers(self) -> tuple[str, ...]:
        """Those that it takes, as they are or through a tensor map."""
        return tuple(self.buffer_of(name) for name in self.args if name not in self.scalars)

    def buffer_of(self, argument: str) -> str:
        return self.tensor_maps[argument].buffer if argument in self.tensor_maps else argument

    def renamed(self, buffers: Mapping[str, str]) -> "Launch":
        """With other buffers in place of these."""
        maps = {
            name: replace(one, buffer=buffers.get(one.buffer, one.buffer))
            for name, one in self.tensor_maps.items()
        }
        return replace(self, args=tuple(buffers.get(a, a) for a in self.args), tensor_maps=maps)

    def sized(self, blocks: int, values: Mapping[str, float]) -> "Launch":
        """Of a kernel that is built for any size."""
        given = {
            name: (kind, repr(values.get(name, v))) for name, (kind, v) in self.numbers.items()
        }
        maps = {name: one.sized(values) for name, one in self.tensor_maps.items()}
        return replace(self, grid=self.grid and (blocks, 1, 1), scalars=given, tensor_maps=maps)

    @property
    def numbers(self) -> dict[str, tuple[str, float]]:
        """The scalars, with their values as numbers."""
        return {name: (kind, scalars.number(kind, v)) for name, (kind, v) in self.scalars.items()}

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

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """From protocol 5 on, a pickler may take the files apart from the rest."""
        wrap = pickle.PickleBuffer if int(protocol) >= 5 else bytes
        return Build, (self.manifest, {name: wrap(file) for name, file in self.files.items()})


@dataclass(frozen=True)
class Runtime:
    """How a build is called without its back end, by `orchestrator.load` and in an export."""

    kind: Literal["cubin", "tvm", "template", "interpreter", "library", "function"]
    command: tuple[str, ...] = ()  # A template's compiler and arguments, or a library's linker.
    includes: tuple[str, ...] = ()  # The folders of its headers.
