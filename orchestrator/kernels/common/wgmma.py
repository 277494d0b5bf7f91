"""A warpgroup's products on Hopper's tensor cores, which run while its threads go on.

A batch is `fence`, some `multiply`, and `commit`. Its registers are not to be touched until `wait`.
"""

from typing import NamedTuple

from orchestrator.kernels.common.cuda import PTX_TYPES, pin, ptx
from orchestrator.kernels.common.ir import Buffer, Condition, Value, constant
from orchestrator.kernels.common.shared_memory import Region, SwizzledTile

_SWIZZLE_128 = 1 << 62


class Factor(NamedTuple):
    """Sixteen values of k of a matrix in shared memory."""

    descriptor: Value
    transposed: bool = False


def by_lines(tile: SwizzledTile, square: int) -> Factor:
    """A factor whose lines run along k. `square` counts k in sixteens."""
    start = tile.region + tile.place(0, square % 4 * 2, square // 4)
    return Factor(_descriptor(start, 1, 64, _SWIZZLE_128))


def by_columns(tile: SwizzledTile, square: int) -> Factor:
    """A factor with a line for each value of k."""
    start = tile.region + tile.place(16 * square, 0)
    return Factor(_descriptor(start, tile.lines * 8, 64, _SWIZZLE_128), transposed=True)


def by_pieces(start: Region, lines: int) -> Factor:
    """A factor without a swizzle, which has the first piece of all its lines, then the second."""
    return Factor(_descriptor(start, lines, 8, 0))


def multiply(
    dtype: str, acc: list[Value], a: Factor | list[Value], b: Factor, add: Condition = True
) -> None:
    """64 x 16 times 16 x (2 · len(acc)). `a` may be four words in registers."""
    kind = PTX_TYPES[dtype]
    instruction = f"wgmma.mma_async.sync.aligned.m64n{2 * len(acc)}k16.f32.{kind}.{kind}"
    left, flags = ([a.descriptor], [int(a.transposed)]) if isinstance(a, Factor) else (a, [])
    ptx(instruction, *acc, *left, b.descriptor, add, 1, 1, *flags, int(b.transposed))


def fence() -> None:
    ptx("wgmma.fence.sync.aligned")


def commit() -> None:
    ptx("wgmma.commit_group.sync.aligned")


def wait(pending: int, *results: Buffer) -> None:
    """Until only so many batches are unfinished. No use of `results` moves before this."""
    ptx("wgmma.wait_group.sync.aligned", pending)
    pin(*results)


def _descriptor(start: Region, leading: int, stride: int, swizzle: int) -> Value:
    """PTX calls the two distances, which are in pieces, the leading and the stride offset."""
    low = (start.origin + start.start + leading * 2**16).to("uint32")
    return constant(swizzle + stride * 2**32, "uint64") | low.to("uint64")
