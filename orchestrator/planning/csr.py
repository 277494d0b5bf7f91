"""Plans a product whose sparse matrix is stored as compressed rows.

Layouts lie below each other as one tall matrix. A row that is too long for one worker is cut into
*pieces*. These count as further rows after the last, and a later launch adds their results up.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.entries import EntryMask
from orchestrator.planning.planners import Tables

Numbers = NDArray[np.int64]

JOB_ROWS = 256  # The sums of a CPU's job stay in L2.
_ADDING = 4  # So many pieces are added up in the time that one entry takes.
_ROW_COST = 6  # Starting and storing a row takes as long as so many entries.
_LONGEST_SEGMENT = 1024  # Longer sums in float32 would lose too many digits.
_LEAST_SEGMENT = 5  # With fewer entries on average, segments cost more than slabs save.


@dataclass(frozen=True, eq=False)
class CutRows:
    """Where the entries of each row and piece start and end. A row that is cut has none itself."""

    starts: Numbers
    ends: Numbers
    sums: NDArray[np.int32]  # For each row that is cut: its number, its first piece, and how many.

    @property
    def pieces(self) -> int:
        return int(self.sums[:, 2].sum())


def cut_rows(mask: EntryMask, longest: int) -> CutRows:
    """A row's pieces are added one after the other, so a very long row has longer ones."""
    offsets = mask.offsets.astype(np.int64)
    starts, ends = offsets[:-1], offsets[1:].copy()
    rows = np.flatnonzero(ends - starts > longest)
    lengths = (ends - starts)[rows]
    counts = -(-lengths // np.maximum(longest, np.sqrt(lengths / _ADDING).astype(np.int64)))
    owner = np.repeat(np.arange(len(rows)), counts)
    number = _runs(np.zeros_like(counts), counts)
    first, last = (
        starts[rows][owner] + (number + end) * lengths[owner] // counts[owner] for end in (0, 1)
    )
    ends[rows] = starts[rows]
    sums = np.column_stack([rows, np.cumsum(counts) - counts, counts]).astype(np.int32)
    return CutRows(np.r_[starts, first], np.r_[ends, last], sums)


def by_length(rows: CutRows, batch: int) -> NDArray[np.int32]:
    """For a GPU: each row's start, end and number. Neighbours take equally many batches."""
    order = np.argsort((rows.starts - rows.ends) // batch, kind="stable")
    jobs = np.column_stack([rows.starts[order], rows.ends[order], order, np.zeros_like(order)])
    return jobs.astype(np.int32)


def slab_for(mask: EntryMask, slabs: tuple[int, ...]) -> int:
    """The first of these numbers of columns in which a row has enough entries, or else all."""
    width = mask.shape[1]
    fitting = (slab for slab in slabs if slab * mask.density >= _LEAST_SEGMENT)
    return -(-width // -(-width // next(fitting, width)))


def in_segments(
    mask: EntryMask, rows: CutRows, slab: int, threads: int
) -> tuple[Tables, Numbers | None]:
    """For a CPU: the tables, and the order of the entries unless that is the mask's own.

    A *job* is a run of rows, which goes through the columns a *slab* at a time, so that the slab's
    part of I stays in the cache. A *segment* is a row's entries in one slab. Those of a slab are
    sorted by length, which lets the CPU predict where each loop ends.

    `jobs` has the first row, the number of rows, and the first and last segment. `segments` has the
    row within its job, and the start and end of its entries. `shares` has each thread's first job.
    """
    first_rows, shares = _jobs(rows, mask.shape[0], threads)
    filled = np.flatnonzero(rows.ends > rows.starts)
    filled = filled[np.argsort(rows.starts[filled], kind="stable")]
    slabs = mask.columns // slab
    begins = np.diff(slabs, prepend=-1) != 0
    begins[rows.starts[filled]] = begins[::_LONGEST_SEGMENT] = True
    starts = np.flatnonzero(begins)
    lengths = np.diff(starts, append=len(slabs))
    row = filled[np.searchsorted(rows.starts[filled], starts, side="right") - 1]
    job = np.searchsorted(first_rows, row, side="right") - 1
    has_slabs = slab < mask.shape[1]
    turn = np.lexsort((lengths, slabs[starts], job) if has_slabs else (job,))
    row, job, starts, lengths = row[turn], job[turn], starts[turn], lengths[turn]
    order = _runs(starts, lengths) if has_slabs else None
    starts = np.cumsum(lengths) - lengths if has_slabs else starts
    bounds = np.searchsorted(job, np.arange(len(first_rows)))
    tables = {
        "jobs": np.column_stack([first_rows[:-1], np.diff(first_rows), bounds[:-1], bounds[1:]]),
        "segments": np.column_stack([row - first_rows[job], starts, starts + lengths]),
        "shares": shares,
    }
    return {name: table.astype(np.int32) for name, table in tables.items()}, order


def _jobs(rows: CutRows, whole_rows: int, threads: int) -> tuple[Numbers, Numbers]:
    """Each job's first row, with the end of the last, and each thread's first job, likewise."""
    reached = np.r_[0, np.cumsum(rows.ends - rows.starts + _ROW_COST)]
    cuts = np.searchsorted(reached, np.arange(threads + 1) * reached[-1] // threads)
    parts = np.union1d(cuts, [whole_rows])  # No job has both rows and pieces.
    firsts = [np.arange(start, end, JOB_ROWS) for start, end in itertools.pairwise(parts)]
    first_rows = np.concatenate([*firsts, parts[-1:]])
    return first_rows, np.searchsorted(first_rows, cuts)


def _runs(starts: Numbers, lengths: Numbers) -> Numbers:
    """The numbers of all these ranges, one range after the other."""
    return np.arange(lengths.sum()) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
