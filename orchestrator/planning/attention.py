"""Plans attention: a job has some queries, and visits their keys in steps of equal length.

Its queries are those of a few block rows that keep similar keys, as in a tile. The blocks of keys
that all of them keep whole come first, so that only the last steps need a mask.
"""

import math
from dataclasses import dataclass

import numpy as np

from orchestrator.masks.base import Indices
from orchestrator.masks.mask import Grid, Mask
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Layout, Plan, Tables, Tiles
from orchestrator.planning.similarity import Order, packed
from orchestrator.planning.tiles import Tiler, Tiling, within_limit


@dataclass(frozen=True, eq=False)
class AttentionPlan:
    """Place p of a job's visit is key `keys[start + p // bn] * bn + p % bn`.

    Bit x of `bits[first + step - whole, word, y // grain]` says whether the job's query y keeps
    place 32 * word + x of a step. Keys past the last one, and those that pad a visit, are dropped.
    """

    jobs: Indices  # For each: its layout, start, whole steps, all steps, and first.
    queries: Indices  # (jobs, rows), with -1 where a job has fewer.
    keys: Indices
    bits: Indices
    grain: int
    tiling: Tiling
    split_ms: float

    @property
    def steps(self) -> Indices:
        return self.jobs[:, 3]

    def tables(self, order: Order) -> Tables:
        """With the jobs in the given order."""
        ordered = {"jobs": self.jobs[order], "queries": self.queries[order]}
        return ordered | {"keys": self.keys, "bits": self.bits}

    def plan(self, problem: Problem, planner: Tiles, tables: Tables) -> Plan:
        return planner.plan(problem, self.tiling, tables, self.split_ms, Layout.MATRIX)


def plan_attention(
    problem: Problem, planner: Tiles, tiler: Tiler, rows: int, step: int, by_query: bool = False
) -> AttentionPlan:
    """Jobs of `rows` queries and `step` keys. With `by_query`, each query has bits of its own."""
    mask = problem.masks["output"]
    (m, n), (bm, bn) = mask.shape, mask.block
    height, width = planner.shape(tiler.work, rows, step)
    grain = 1 if by_query or mask.partial.size else math.gcd(bm, rows)
    whole = mask.whole()
    whole[:, :, -1] &= n % bn == 0
    jobs: list[tuple[int, ...]] = []
    # A job without steps still looks up its first keys, and finds these.
    queries, keys = [], [np.zeros(-(-step // bn), dtype=np.intp)]
    bits = [np.zeros((1, -(-step // 32), rows // grain), dtype=np.int32)]
    start, first = len(keys[0]), 1
    for layout in range(problem.layouts):
        for lines, columns in _groups(tiler, layout, height):
            plain = whole[layout][lines][:, columns].all(axis=0)
            columns = columns[np.argsort(~plain, kind="stable")]
            easy, steps = int(plain.sum()) * bn // step, -(-len(columns) * bn // step)
            spanned = (lines[:, None] * bm + np.arange(bm)).ravel()
            own = spanned[spanned < m]
            own = np.pad(own, (0, -len(own) % rows), constant_values=-1).reshape(-1, rows)
            within_limit((first + len(own) * (steps - easy)) * bits[0].size)
            skipped, offset = divmod(easy * step, bn)
            kept = _kept(mask, layout, lines, columns[skipped:], grain)[:, offset:]
            for part, members in enumerate(own):
                jobs.append((layout, start if steps else 0, easy, steps, first))
                queries.append(members)
                bits.append(_words(kept[part * rows // grain :], rows // grain, steps - easy, step))
                first += steps - easy
            keys.append(np.resize(columns, -(-steps * step // bn)))
            start += len(keys[-1])
    return AttentionPlan(
        np.array(jobs, dtype=np.int32),
        np.array(queries, dtype=np.int32),
        np.concatenate(keys).astype(np.int32),
        np.ascontiguousarray(np.concatenate(bits)),
        grain,
        tiler.tiling(height, width),
        tiler.elapsed_ms,
    )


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


def _kept(mask: Mask, layout: int, lines: Order, columns: Order, grain: int) -> Grid:
    """Every `grain`-th row of these blocks, element by element."""
    bm, bn = mask.block
    if mask.partial.size:
        places = np.ravel_multi_index((layout, lines[:, None], columns), mask.blocks.shape)
        blocks = mask.at(places.ravel()).reshape(*places.shape, bm, bn)
        return blocks.swapaxes(1, 2).reshape(len(lines) * bm, len(columns) * bn)
    inside = (columns[:, None] * bn + np.arange(bn)).ravel() < mask.shape[1]
    kept: Grid = mask.blocks[layout][lines][:, columns].repeat(bn, axis=1) & inside
    return kept.repeat(bm // grain, axis=0)


def _words(kept: Grid, rows: int, steps: int, step: int) -> Indices:
    """The first rows as (steps, words, rows)."""
    whole = np.zeros((rows, steps * step), dtype=bool)
    whole[: len(kept), : kept.shape[1]] = kept[:rows]
    return packed(whole.reshape(rows, steps, step), 4).view("<i4").transpose(1, 2, 0)
