"""A chosen plan of attention, with its figures and what its picture shows."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from orchestrator.masks.base import Indices
from orchestrator.masks.mask import Grid
from orchestrator.ops.base import Problem
from orchestrator.planning.attention.by_blocks import ByBlocks
from orchestrator.planning.attention.by_tokens import Part
from orchestrator.planning.attention.tables import JobTables
from orchestrator.planning.planners import Layout, Plan, Tables
from orchestrator.planning.projections import Projection, sample
from orchestrator.planning.reordering import unions
from orchestrator.planning.similarity import unpacked


@dataclass(frozen=True, eq=False)
class AttentionPlan:
    """Its jobs, and where they came from."""

    jobs: JobTables
    blocks: ByBlocks
    parts: list[Part]  # Of the first layout. Jobs of whole blocks have none.

    def described(self, problem: Problem, tables: Tables, merges: str) -> Plan:
        """`merges` is that table's name, if there is one."""
        planner = self.blocks.planner
        shape = self.jobs.shape
        elapsed_ms = self.blocks.tiler.elapsed_ms
        stats = {"reordered_parts": len(self.parts), "merged_rows": len(tables.get(merges, ()))}
        if not self.parts:
            plan = planner.plan(
                problem, self.blocks.tiling(shape), tables, elapsed_ms, Layout.MATRIX
            )
            return dataclasses.replace(plan, stats=plan.stats | stats)
        tiles = int(self.jobs.steps.sum())
        fill = self.blocks.mask.kept / (tiles * shape.rows * shape.step) if tiles else 1.0
        figures = {"tiles": tiles, "tile_fill": fill, "padding": 1 - fill, "split_ms": elapsed_ms}
        as_given, parts = self._projections()
        return Plan(
            planner.name, Layout.MATRIX, tables, figures | stats, {"output": as_given}, parts
        )

    def _projections(self) -> tuple[Projection, dict[str, Projection]]:
        """The mask as it was given, and each part in its order. A job has one colour in all."""
        (m, n), height, first_job, parts = self.blocks.mask.shape, self.jobs.shape.rows, 0, {}
        down, across = sample(m), sample(n)
        kept = np.zeros((len(down), len(across)), dtype=bool)
        labels = np.full(kept.shape, -1, dtype=np.int32)
        for number, part in enumerate(self.parts, start=1):
            used, jobs = unpacked(unions(*part, height), n), np.full(m, -1, dtype=np.int32)
            jobs[part.order] = np.arange(len(part.order)) // height
            shown = functools.partial(_shown, part, used, jobs, first_job)
            # By the middle between the first job that visits them and the last.
            keys = np.argsort(used.argmax(axis=0) - used[::-1].argmax(axis=0), kind="stable")
            caption = f"part {number} of {len(self.parts)}, " * (len(self.parts) > 1) + "reordered"
            parts[caption] = shown(part.order[sample(len(part.order))], keys[across])
            own = shown(down, across)
            labels = np.where(own.kept | (~kept & (labels < 0)), own.labels, labels)
            kept, first_job = kept | own.kept, first_job + len(used)
        return Projection(kept, labels), parts


def _shown(
    part: Part, used: Grid, jobs: Indices, first_job: int, rows: np.ndarray, keys: np.ndarray
) -> Projection:
    """`jobs` has each row's, or -1, and `used` each job's keys."""
    is_visited = used[np.ix_(jobs[rows], keys)] & (jobs[rows, None] >= 0)
    labels = np.where(is_visited, jobs[rows, None] + first_job, -1)
    return Projection(unpacked(part.bits[rows], used.shape[1])[:, keys], labels)
