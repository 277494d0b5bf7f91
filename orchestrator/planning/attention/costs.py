"""Estimates a plan's time on a device, and cuts the jobs that would end long after the others."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from orchestrator.planning.attention.tables import FIRST_BITS, START, STEPS, WHOLE_STEPS, JobTables

_MOST_PIECES = 32  # One thread merges them.
_SHORTEST_PIECE = 4
_PIECE = 0.7  # Of the steps that a worker has on average.


class Costs(NamedTuple):
    """Of one kernel, in nanoseconds."""

    workers: int  # So many jobs run at once.
    step: float  # For one of them, while all are busy.
    job: float  # Beside its steps.
    alone: float  # The share of those times that it takes while the others are idle.
    merge: float  # The launch that merges.
    slot: float  # What each result adds to that.


class Load(NamedTuple):
    """The jobs of a plan."""

    steps: np.ndarray  # Of each.
    repeats: int
    rows: int  # Of a job.
    slots: int = 0

    def time(self, costs: Costs, pieces: np.ndarray) -> float:
        """With each job cut into so many."""
        jobs, total = int(pieces.sum()), float(self.steps.sum())
        work = (total * costs.step + jobs * costs.job) * self.repeats / costs.workers
        longest = np.ceil(self.steps / pieces).max() * costs.step + costs.job
        # The workers don't end together: the last runs on alone, for about half a job.
        rest = max(longest - work, (total / jobs * costs.step + costs.job) / 2) * costs.alone
        slots = (self.slots + int(pieces[pieces > 1].sum()) * self.rows) * self.repeats
        return float(work + rest) + (costs.merge + slots * costs.slot) * (slots > 0)

    def best_pieces(self, costs: Costs) -> np.ndarray:
        """For each job. The shortest that it tries are a good part of a worker's share."""
        shortest = max(_SHORTEST_PIECE, _PIECE * self.steps.sum() * self.repeats / costs.workers)
        lengths = math.inf, *(shortest * factor for factor in (8, 4, 2, 1))
        cuts: list[np.ndarray] = [
            np.ceil(self.steps / each).clip(1, _MOST_PIECES).astype(int) for each in lengths
        ]
        return cuts[int(np.argmin([self.time(costs, pieces) for pieces in cuts]))]


def cut(tables: JobTables, pieces: np.ndarray) -> JobTables:
    """Each thread block's work in so many, with equal shares of its steps."""
    if (pieces == 1).all():
        return tables
    members, shape = tables.members, tables.shape
    block = np.arange(len(pieces)).repeat(pieces)
    piece = (np.arange(len(block)) - (np.cumsum(pieces) - pieces)[block]).repeat(members)
    sources = (block[:, None] * members + np.arange(members)).ravel()
    jobs, among = tables.jobs[sources], pieces[block].repeat(members)
    first, end = (jobs[:, STEPS] * at // among for at in (piece, piece + 1))
    jobs[:, START] += first * (shape.step // shape.run)
    jobs[:, FIRST_BITS] += (first - jobs[:, WHOLE_STEPS]).clip(min=0)
    jobs[:, WHOLE_STEPS] = (jobs[:, WHOLE_STEPS] - first).clip(0, end - first)
    jobs[:, STEPS] = end - first
    return dataclasses.replace(tables, jobs=jobs, queries=tables.queries[sources])
