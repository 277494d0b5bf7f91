"""Plans attention: a job has some queries, and visits their keys in steps of equal length.

Its queries are those of a few block rows that keep similar keys, as in a tile. The blocks of keys
that all of them keep whole come first, so that only the last steps need a mask.

The gradients of the keys take the same tables for the transposed mask: there a job has some keys,
and visits their queries.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from orchestrator.masks.base import Indices
from orchestrator.masks.mask import WHOLE, Grid, Mask, as_matrix
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Layout, Plan, Tables, Tiles
from orchestrator.planning.similarity import Order, packed
from orchestrator.planning.tiles import Tiler, within_limit

# The columns of the table of jobs. A job's sequence and head are the first that it runs for.
SEQUENCE, HEAD, START, WHOLE_STEPS, STEPS, FIRST_BITS = range(6)
JOB_COLUMNS = 6
LONGEST_RUN = 16
LOOK_AHEAD = 8  # A kernel may read the keys of so many steps after a job's last, and ignores them.


@dataclass(frozen=True)
class JobShape:
    """A job has so many rows, and visits `step` keys at a time, in runs of neighbours."""

    rows: int
    step: int
    run: int

    @property
    def words(self) -> int:
        """Of a row's bits for one step."""
        return -(-self.step // 32)


def run_for(block: int) -> int:
    return math.gcd(block, LONGEST_RUN)


def heads_to_pack(group: int, queries: int, rows: int) -> int:
    """How many of the query heads that share a key head fit into one job with all their queries."""
    most = max(1, min(group, rows // queries))
    return max(count for count in range(1, most + 1) if group % count == 0)


@dataclass(frozen=True, eq=False)
class AttentionPlan:
    """Place p of a job's visit is key `keys[start + p // run] + p % run`, or else the last key.

    Bit x of `bits[first + step - whole, word, y // grain]` says whether the job's row y keeps place
    32 * word + x of a step. Keys past the last one, and those that pad a visit, are dropped.
    Every run starts inside the keys.

    A row is one query of one of `pack` heads. Its entry in `queries` has the query's number above
    the bits that count those heads.
    """

    jobs: Indices  # (jobs, JOB_COLUMNS)
    queries: Indices  # (jobs, rows), with -1 where a job has fewer.
    keys: Indices
    bits: Indices
    grain: int
    pack: int
    members: int  # So many jobs in a row have the same rows, and one thread block runs them.
    tiler: Tiler
    tile: tuple[int, int]  # In blocks.

    @property
    def steps(self) -> Indices:
        """Of each thread block."""
        steps: Indices = self.jobs[:, STEPS].reshape(-1, self.members).sum(axis=1)
        return steps

    def tables(self, order: Order) -> Tables:
        """With the thread blocks in the given order."""
        order = (order[:, None] * self.members + np.arange(self.members)).ravel()
        ordered = {"jobs": self.jobs[order], "queries": self.queries[order]}
        return ordered | {"keys": self.keys, "bits": self.bits}

    def plan(self, problem: Problem, planner: Tiles, tables: Tables) -> Plan:
        split_ms, tiling = self.tiler.elapsed_ms, self.tiler.tiling(*self.tile)
        return planner.plan(problem, tiling, tables, split_ms, Layout.MATRIX)


def plan_attention(
    mask: Mask,
    planner: Tiles,
    tiler: Tiler,
    shape: JobShape,
    group: int = 1,
    by_query: bool = False,
    members: int = 1,
) -> AttentionPlan:
    """A job may have the queries of `group` heads. With `by_query`, each row has bits of its own.

    `members` layouts in a row get jobs with the same rows, which follow each other in the tables.
    The tiler has them as one layout.
    """
    (m, n), (bm, bn), rows, step = mask.shape, mask.block, shape.rows, shape.step
    pack = heads_to_pack(group, m, rows) if mask.heads == 1 else 1
    tile = planner.shape(tiler.work, rows // pack, step)
    grain = 1 if by_query or mask.partial.size or pack > 1 else math.gcd(bm, rows)
    bits = _Bits(mask, shape, grain, pack)
    jobs: list[tuple[int, ...]] = []
    queries, keys, start = [], [], 0
    places: list[int] = []  # A large block makes several jobs, and its members' must take turns.
    for layouts in np.arange(mask.layouts).reshape(-1, members).tolist():
        groups = _groups(tiler, layouts[0] // members, tile[0])
        for (lines, used), layout in itertools.product(groups, layouts):
            columns = used[mask.blocks[layout, lines][:, used].any(axis=0)] if members > 1 else used
            entries = mask.crossing(layout, lines, columns)
            is_plain = (entries == WHOLE).all(axis=0) & ((columns + 1) * bn <= n)
            order = np.argsort(~is_plain, kind="stable")
            runs = (columns[order, None] * bn + np.arange(0, bn, shape.run)).ravel()
            length = len(columns) * bn - max(0, int(columns.max(initial=-1) + 1) * bn - n)
            easy, steps = int(is_plain.sum()) * bn // step, -(-length // step)
            own = (lines[:, None] * bm + np.arange(bm)).ravel()
            own = ((own[own < m, None] << (pack - 1).bit_length()) + np.arange(pack)).ravel()
            skipped, offset = divmod(easy * step, bn)
            span = offset, length - skipped * bn
            firsts = bits.firsts(entries[:, order[skipped:]], span, len(own))
            places += (
                places[-len(firsts) :]
                if layout % members
                else range(len(jobs), len(jobs) + len(firsts))
            )
            for part, first in enumerate(firsts):
                jobs.append((*divmod(layout, mask.heads), start, easy, steps, first))
                queries.append(np.full(rows, -1, dtype=np.int32))
                some = own[part * bits.used_rows :][: bits.used_rows]
                queries[-1][: len(some)] = some
            keys.append(np.resize(runs[runs < n].astype(np.int32), steps * step // shape.run))
            within_limit(start := start + len(keys[-1]))
    keys.append(np.zeros(LOOK_AHEAD * step // shape.run, dtype=np.int32))
    order = np.argsort(places, kind="stable")
    tables = np.array(jobs, np.int32)[order], np.array(queries)[order], np.concatenate(keys)
    return AttentionPlan(*tables, bits.table(), grain, pack, members, tiler, tile)


def _groups(tiler: Tiler, layout: int, height: int) -> list[tuple[Order, Order]]:
    """Block rows, and the block columns that they use. Rows with none need their zeros too."""
    groups, used, counts = tiler.groups(layout, height)
    ends = np.cumsum(counts)
    found = [
        (group[group >= 0].astype(np.intp), used[end - count : end])
        for group, count, end in zip(groups, counts, ends, strict=True)
    ]
    empty = np.flatnonzero(~tiler.work.output[layout].any(axis=1))
    return found + [(empty[at : at + height], used[:0]) for at in range(0, len(empty), height)]


class _Bits:
    """The table of bits. Jobs whose masked steps are alike share their entries."""

    def __init__(self, mask: Mask, shape: JobShape, grain: int, pack: int) -> None:
        self._palette, self._shape, self._grain, self._pack = mask.palette, shape, grain, pack
        self.used_rows = shape.rows // pack * pack
        self._parts = [np.zeros((1, shape.words, shape.rows // grain), dtype=np.int32)]
        self._count = 1
        self._known: dict[object, list[int]] = {}

    def firsts(self, entries: Indices, span: tuple[int, int], rows: int) -> list[int]:
        """The first entry of each job, for so many rows of these blocks and a span of columns."""
        if (key := (entries.tobytes(), entries.shape, span, rows)) not in self._known:
            step, bands = self._shape.step, self.used_rows // self._grain
            jobs, steps = -(-rows // self.used_rows), max(0, -(-(span[1] - span[0]) // step))
            within_limit((self._count + jobs * steps) * self._parts[0].size)
            self._known[key] = [self._count + job * steps for job in range(jobs)]
            self._count += jobs * steps
            kept = as_matrix(self._palette[:, :: self._grain][entries])[:, slice(*span)]
            kept = kept[: -(-rows // (self._pack * self._grain))].repeat(self._pack, axis=0)
            self._parts += [self._words(kept[job * bands :][:bands], steps) for job in range(jobs)]
        return self._known[key]

    def table(self) -> Indices:
        return np.ascontiguousarray(np.concatenate(self._parts))

    def _words(self, kept: Grid, steps: int) -> Indices:
        """As (steps, words, bands)."""
        bands, step = self._shape.rows // self._grain, self._shape.step
        whole = np.zeros((bands, steps * step), dtype=bool)
        whole[: len(kept), : kept.shape[1]] = kept
        return packed(whole.reshape(bands, steps, step), 4).view("<i4").transpose(1, 2, 0)
