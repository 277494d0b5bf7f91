"""Jobs whose queries come from anywhere, and visit just the keys that one of them keeps.

So only the queries need an order. Where no one order serves, as for a band and a stride, the mask
is split into two parts that each have their own.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from orchestrator.masks.mask import Grid, Mask, as_matrix
from orchestrator.planning.attention.tables import JobShape, JobTables, TableWriter, Visit
from orchestrator.planning.planners import Tiles
from orchestrator.planning.reordering import reordered, unions
from orchestrator.planning.similarity import Bits, Order, count, packed, unpacked

_MOST_ELEMENTS = 2**34  # Of all layouts together. Each takes a bit.
_STRIP = 2**22  # Elements that are unpacked at once.
_SIDE = 64  # Orders and parts are found for jobs of so many rows and keys a step.
_SHARED_BY = 4  # A key is in the first part if more of a job's queries than this keep it.
_SAMPLED_JOBS, _SAMPLED_STRIPS = 16, 8
_LEAST_DISTANCE = 2.5


class Part(NamedTuple):
    """Some of a layout's elements, and the order in which jobs take the rows that have any."""

    bits: Bits
    order: Order

    def groups(self, rows: int) -> Iterator[Order]:
        return (self.order[top : top + rows] for top in range(0, len(self.order), rows))


class ByTokens:
    """A mask as one part, and as two where that might pay. A layout is searched on demand."""

    def __init__(self, mask: Mask, planner: Tiles) -> None:
        self.mask, self._planner = mask, planner
        self.parts = functools.cache(self._find_parts)
        self.steps = functools.cache(self._count_steps)
        self._unions = functools.cache(self._find_unions)

    @staticmethod
    def suits(mask: Mask, planner: Tiles) -> bool:
        """The rows of a whole block are the same, so there an order of the blocks does as well."""
        is_fine = mask.partial.size > 0 or min(mask.block) < 8 or planner.reorder == "always"
        fits = mask.layouts * mask.shape[0] * mask.shape[1] <= _MOST_ELEMENTS
        return planner.reorders and is_fine and fits

    def is_in_order(self, layout: int) -> bool:
        """Whether a query differs from the next by about a key at each end, as in a window.

        No order beats that, and a few rows tell it without unpacking the mask.
        """
        m, distances = self.mask.shape[0], []
        for top in ((2 * at + 1) * m // (2 * _SAMPLED_STRIPS) for at in range(_SAMPLED_STRIPS)):
            bits = packed(self.mask.rows(layout, slice(top, min(m, top + _SIDE))))
            distances += count(bits[1:] ^ bits[:-1]).tolist()
        return sum(distances) <= _LEAST_DISTANCE * len(distances)

    def _count_steps(self, shape: JobShape, is_split: bool, layout: int) -> np.ndarray:
        """Of each of a layout's jobs, without making the tables."""
        used = self._unions(shape.rows, is_split, layout)
        if shape.run == 1:
            return -(-count(used) // shape.step)
        runs = [len(_runs(unpacked(bits, self.mask.shape[1]), shape.run)[0]) for bits in used]
        return np.asarray(-(-np.array(runs) * shape.run // shape.step))

    def slots(self, layout: int) -> int:
        """The results that are merged if it is split."""
        return 2 * sum(len(part.order) for part in self.parts(layout)[True][1:])

    def tables(self, shape: JobShape, is_split: bool) -> JobTables:
        writer = TableWriter(shape, self.mask.heads, grain=1, pack=1, members=1)
        for layout in range(self.mask.layouts):
            for part in self.parts(layout)[is_split]:
                for queries in map(np.sort, part.groups(shape.rows)):
                    writer.add(queries, [self._visit(shape, layout, part.bits[queries])])
        return writer.written()

    def _find_parts(self, layout: int) -> tuple[list[Part], list[Part]]:
        """Not split, and split. Without a good split, both are the same."""
        bits = _bits_of(self.mask, layout)
        orders = np.arange(len(bits)), reordered(bits, _SIDE)
        costs = [_steps(unions(bits, order, _SIDE)) for order in orders]
        whole = [Part(bits, orders[int(np.argmin(costs))])]
        for order in () if self._planner.split == "never" else orders:
            most_steps = math.inf if self._planner.split == "always" else min(costs) / 2
            if parts := _split(Part(bits, order), most_steps):
                return whole, parts
        return whole, whole

    def _find_unions(self, rows: int, is_split: bool, layout: int) -> Bits:
        return np.concatenate([unions(*part, rows) for part in self.parts(layout)[is_split]])

    def _visit(self, shape: JobShape, layout: int, bits: Bits) -> Visit:
        n, run = self.mask.shape[1], shape.run
        some, every = (unpacked(join.reduce(bits), n) for join in (np.bitwise_or, np.bitwise_and))
        runs, lengths = _runs(some, run)
        places = np.minimum(runs[:, None] + np.arange(run), n - 1)
        counts = np.arange(run) < lengths[:, None]  # The rest of a run may be another's.
        is_plain = (every[places] & counts).all(axis=1)
        order = np.argsort(~is_plain, kind="stable")
        whole_steps, steps = int(is_plain.sum()) * run // shape.step, -(-places.size // shape.step)
        places, counts = (x[order].ravel()[whole_steps * shape.step :] for x in (places, counts))
        wanted = (counts << places % 8).astype(np.uint8)

        def kept() -> Grid:
            return np.asarray(bits.view(np.uint8).take(places // 8, axis=1) & wanted != 0)

        return Visit(layout, runs[order], whole_steps, steps, kept)


def _bits_of(mask: Mask, layout: int) -> Bits:
    (m, n), (bm, bn), (_, down, across) = mask.shape, mask.block, mask.blocks.shape
    bits = np.zeros((m, -(-n // 64)), dtype=np.uint64)
    palette, by_octets, height = mask.palette, bn % 8 == 0, max(1, _STRIP // (n * bm))
    if by_octets:  # A block's row then moves in one piece, or in a few.
        words = np.packbits(palette, bitorder="little").view(f"u{math.gcd(bn // 8, 8)}")
        palette = words.reshape(len(palette), bm, -1)
    for top in range(0, down, height):
        lines = np.arange(top, min(top + height, down))
        strip = as_matrix(palette[mask.crossing(layout, lines, np.arange(across))])[: m - top * bm]
        strip = np.ascontiguousarray(strip)
        octets = strip.view(np.uint8) if by_octets else np.packbits(strip, 1, bitorder="little")
        bits.view(np.uint8)[top * bm :][: len(strip), : -(-n // 8)] = octets[:, : -(-n // 8)]
    bits[:, -1] &= np.uint64(2**64 - 1 >> -n % 64)  # A whole block may stick out.
    return bits


def _runs(used: Grid, run: int) -> tuple[Order, Order]:
    """Runs that cover the used keys, from the start of each stretch of them, and what each has."""
    starts, ends = np.flatnonzero(np.diff(used, prepend=False, append=False)).reshape(-1, 2).T
    counts = -(-(ends - starts) // run)
    runs = (starts - (np.cumsum(counts) - counts) * run).repeat(counts)
    runs += np.arange(len(runs)) * run
    return runs, np.minimum(ends.repeat(counts) - runs, run)


def _steps(used: Bits) -> int:
    return int((-(-count(used) // _SIDE)).sum())


def _split(whole: Part, most_steps: float) -> list[Part] | None:
    """The keys that a job's queries share, and the rest in an order of its own.

    The first must have a good share of the elements, in at most so many steps.
    """
    bits, groups = whole.bits, list(whole.groups(_SIDE))
    sample = [bits[rows] for rows in groups[:: -(-len(groups) // _SAMPLED_JOBS)]]
    shared = np.array([_shared_keys(own) for own in sample])
    inside = sum(int(count(own & keys).sum()) for own, keys in zip(sample, shared, strict=True))
    kept = sum(int(count(own).sum()) for own in sample)
    if 4 * inside < kept or _steps(shared) * len(groups) > most_steps * len(sample):
        return None
    first = bits.copy()
    for rows in groups:
        first[rows] &= _shared_keys(bits[rows])
    rest = bits ^ first
    rows = np.flatnonzero(rest.any(axis=1))
    if not len(rows):
        return None
    return [Part(first, whole.order), Part(rest, rows[reordered(rest[rows], _SIDE)])]


def _shared_keys(bits: Bits) -> Bits:
    """With as many of the next best as fill the last step."""
    counts = unpacked(bits, 64 * bits.shape[1]).sum(axis=0, dtype=np.int16)
    wanted = -(-np.count_nonzero(counts > _SHARED_BY) // _SIDE) * _SIDE
    chosen = np.zeros(len(counts), dtype=bool)
    chosen[np.argsort(-counts, kind="stable")[:wanted]] = True
    return packed(chosen & (counts > 0))
