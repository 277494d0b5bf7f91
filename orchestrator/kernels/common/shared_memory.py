"""A thread block's shared memory, and the swizzled tiles in it. It counts in pieces of 16 bytes."""

import dataclasses
from dataclasses import dataclass

from orchestrator.kernels.common.cuda import ThreadBlock
from orchestrator.kernels.common.ir import Buffer, Int, T, Value, allocate, apply, enter, let
from orchestrator.kernels.common.space import ceil_div

_ALIGNMENT = 64  # Pieces. Hopper's swizzle goes by the address, and repeats after so many.


@dataclass(frozen=True, eq=False)
class Region:
    """The pieces from `start` on."""

    memory: Buffer
    origin: Value  # The address of `memory`, in pieces.
    start: Int

    def __add__(self, pieces: Int) -> "Region":
        return dataclasses.replace(self, start=self.start + pieces)

    def computed(self) -> "Region":
        """The same, with its start kept by a `let`."""
        return dataclasses.replace(self, start=let(self.start))

    def __getitem__(self, piece: Int) -> Value:
        return self.memory[self.start + piece]

    def __setitem__(self, piece: Int, value: Value) -> None:
        self.memory[self.start + piece] = value

    def address(self, piece: Int = 0) -> Value:
        return self.memory.address(self.start + piece)


def shared_memory(threads: ThreadBlock, *sizes: int) -> list[Region]:
    """All of a kernel's dynamic shared memory, as regions that are aligned and don't overlap."""
    starts = [0]
    for size in sizes[:-1]:
        starts.append(starts[-1] + ceil_div(size, _ALIGNMENT) * _ALIGNMENT)
    total = starts[-1] + sizes[-1]
    enter(T.attr({"tirx.dyn_smem_bytes": 16 * total}))
    shared = allocate("uint32x4", total, scope="shared.dyn", align=16 * _ALIGNMENT)
    address = apply(T.cuda.cvta_generic_to_shared, shared.address(0)).to("int32")
    if threads.cluster > 1:  # Its high bits then hold the block's rank, which would spoil wgmma's.
        address &= 2**18 - 1
    origin = let(address >> 4)
    return [Region(shared, origin, start) for start in starts]


@dataclass(frozen=True, eq=False)
class SwizzledTile:
    """A matrix of 16-bit values, as panels of 64 columns that lie one after the other.

    The eight pieces of a panel's line are permuted, so that the same piece of eight lines shares no
    bank. That is the 128-byte swizzle, which wgmma reads and TMA writes. Only mma.sync can do with
    a `width` of four pieces.
    """

    region: Region
    lines: int
    width: int = 8

    def place(self, line: Int, piece: Int, panel: Int = 0) -> Int:
        swizzle = line // (8 // self.width) % self.width
        return panel * (self.lines * self.width) + line * self.width + (piece ^ swizzle)

    def address(self, line: Int, piece: Int, panel: Int = 0) -> Value:
        return self.region.address(self.place(line, piece, panel))

    def piece(self, line: Int, piece: Int, panel: Int = 0) -> Value:
        return self.region[self.place(line, piece, panel)]

    def fragment(self, top: Int, square: Int, lane: Value) -> Value:
        """The address that a lane gives ldmatrix or stmatrix, for a 16 x 16 square of the lines."""
        return self.address(top + lane % 16, square % 4 * 2 + lane // 16, square // 4)
