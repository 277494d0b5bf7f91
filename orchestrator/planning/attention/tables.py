"""The tables of attention: a job has some queries, and visits their keys in steps of equal length.

The keys that all of its queries keep come first, so that only the last steps need a mask. A query
may be in several jobs, whose results are then merged.

The gradients of the keys take the same tables for the transposed mask: there a job has some keys,
and visits their queries.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orchestrator.masks.base import Indices
from orchestrator.masks.mask import Grid
from orchestrator.planning.planners import Tables
from orchestrator.planning.similarity import Order, packed
from orchestrator.planning.tiles import within_limit
from orchestrator.util.keys import digest

# The columns of the table of jobs. A job's sequence and head are the first that it runs for.
SEQUENCE, HEAD, START, WHOLE_STEPS, STEPS, FIRST_BITS = range(6)
JOB_COLUMNS = 6
# The table of merges is as wide, and starts alike. The results of its entry lie in so many slots.
ENTRY, FIRST_SLOT, SLOTS = range(2, 5)
LONGEST_RUN = 16
LOOK_AHEAD = 2  # A kernel may read the keys of so many steps after a job's last, and ignores them.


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
class JobTables:
    """Place p of a job's visit is key `keys[start + p // run] + p % run`, or else the last key.

    Bit x of `bits[first + step - whole, word, y // grain]` says whether the job's row y keeps place
    32 * word + x of a step. Keys past the last one, and those that pad a visit, are dropped.
    Every run starts inside the keys.

    A row is one query of one of `pack` heads. Its entry in `queries` has the query's number above
    the bits that count those heads.
    """

    shape: JobShape
    jobs: Indices  # (jobs, JOB_COLUMNS)
    queries: Indices  # (jobs, rows), with -1 where a job has fewer.
    keys: Indices
    bits: Indices
    grain: int
    pack: int
    members: int  # So many jobs in a row have the same rows, and one thread block runs them.

    @property
    def steps(self) -> Indices:
        """Of each thread block."""
        steps: Indices = self.jobs[:, STEPS].reshape(-1, self.members).sum(axis=1)
        return steps

    def tables(self, order: Order) -> Tables:
        """With the thread blocks in the given order.

        If an entry is in several of them, each leaves its result in a slot. `slots` then lies as
        `queries` does, with -1 for the other rows, and `merges` lists those entries.
        """
        order = (order[:, None] * self.members + np.arange(self.members)).ravel()
        jobs, queries = self.jobs[order], self.queries[order]
        tables = {"jobs": jobs, "queries": queries, "keys": self.keys, "bits": self.bits}
        slots, merges = _slots(jobs[:: self.members], queries[:: self.members])
        shared = {"slots": slots.repeat(self.members, axis=0), "merges": merges}
        return tables | (shared if len(merges) else {})


def _slots(jobs: Indices, queries: Indices) -> tuple[Indices, Indices]:
    job, row = np.nonzero(queries >= 0)
    owners = jobs[job, SEQUENCE], jobs[job, HEAD], queries[job, row]
    numbers = np.ravel_multi_index(owners, [int(own.max()) + 1 for own in owners])
    order = np.argsort(numbers, kind="stable")
    firsts = np.flatnonzero(np.diff(numbers[order], prepend=-1))
    counts = np.diff(firsts, append=len(order))
    shared, slots = order[(counts > 1).repeat(counts)], np.full_like(queries, -1)
    slots[job[shared], row[shared]] = np.arange(len(shared))
    firsts, counts = order[firsts[counts > 1]], counts[counts > 1]
    merges = np.zeros((len(counts), JOB_COLUMNS), dtype=np.int32)
    merges[:, : SLOTS + 1] = np.transpose(
        [*(own[firsts] for own in owners), np.cumsum(counts) - counts, counts]
    )
    return slots, merges


class Visit(NamedTuple):
    """The keys of a group of queries in one layout."""

    layout: int
    runs: np.ndarray  # The first key of each.
    whole_steps: int
    steps: int
    # For each `grain` of the queries, what it keeps of the other steps' places, up to the padding.
    kept: Callable[[], Grid]
    kind: Hashable | None = None  # If it has one, visits of the same kind have the same `kept`.


class TableWriter:
    """Collects jobs. Those whose masked steps are alike share their bits."""

    def __init__(self, shape: JobShape, heads: int, grain: int, pack: int, members: int) -> None:
        self._shape, self._heads = shape, heads
        self._grain, self._pack, self._members = grain, pack, members
        self._used_rows = shape.rows // pack * pack
        self._jobs: list[tuple[int, ...]] = []
        self._queries: list[Indices] = []
        self._keys: list[Indices] = []
        self._bits = [np.zeros((1, shape.words, shape.rows // grain), dtype=np.int32)]
        self._key_count, self._bits_count = 0, 1
        self._known: dict[Hashable, list[int]] = {}

    def add(self, queries: np.ndarray, visits: Sequence[Visit]) -> None:
        """A visit for each member. More queries than a job has rows make several jobs."""
        shape, pack = self._shape, self._pack
        entries = ((queries[:, None] << (pack - 1).bit_length()) + np.arange(pack)).ravel()
        tops, fields = range(0, len(entries), self._used_rows), []
        for visit in visits:
            place = *divmod(visit.layout, self._heads), self._key_count
            firsts = self._first_bits(visit, len(entries))
            fields.append([(*place, visit.whole_steps, visit.steps, first) for first in firsts])
            length = visit.steps * shape.step // shape.run
            self._keys.append(np.resize(visit.runs.astype(np.int32), length))
            self._key_count += length
            within_limit(self._key_count)
        for top, members in zip(tops, zip(*fields, strict=True), strict=True):
            some, own = entries[top : top + self._used_rows], np.full(shape.rows, -1, np.int32)
            own[: len(some)] = some
            self._jobs += members
            self._queries += [own] * len(members)

    def written(self) -> JobTables:
        spare = np.zeros(LOOK_AHEAD * self._shape.step // self._shape.run, dtype=np.int32)
        return JobTables(
            self._shape,
            np.array(self._jobs, np.int32),
            np.array(self._queries),
            np.concatenate([*self._keys, spare]),
            np.ascontiguousarray(np.concatenate(self._bits)),
            self._grain,
            self._pack,
            self._members,
        )

    def _first_bits(self, visit: Visit, rows: int) -> list[int]:
        """The first entry of each of its jobs."""
        words = self._words(visit, rows) if visit.kind is None else None
        kind = (visit.kind, rows) if words is None else digest(words)
        if kind not in self._known:
            jobs, steps = -(-rows // self._used_rows), visit.steps - visit.whole_steps
            within_limit((self._bits_count + jobs * steps) * self._bits[0].size)
            self._known[kind] = [self._bits_count + job * steps for job in range(jobs)]
            self._bits_count += jobs * steps
            self._bits += self._words(visit, rows) if words is None else words
        return self._known[kind]

    def _words(self, visit: Visit, rows: int) -> list[Indices]:
        """For each job, as (steps, words, bands)."""
        shape, steps, found = self._shape, visit.steps - visit.whole_steps, []
        bands, used = shape.rows // self._grain, self._used_rows // self._grain
        kept = visit.kept()[: -(-rows // (self._pack * self._grain))]
        kept = kept.repeat(self._pack, axis=0) if self._pack > 1 else kept
        for top in range(0, len(kept), used):
            own, whole = kept[top : top + used], np.zeros((bands, steps * shape.step), dtype=bool)
            whole[: len(own), : own.shape[1]] = own
            words = packed(whole.reshape(bands, steps, shape.step), 4).view("<i4")
            found.append(words.transpose(1, 2, 0))
        return found
