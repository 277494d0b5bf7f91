"""Chooses what a point's kernel is compared with, where several libraries could be the fastest."""

import asyncio
import dataclasses
import math
from typing import NamedTuple

from orchestrator.backends.cusparse.backend import Cusparse
from orchestrator.backends.library.backend import Library
from orchestrator.backends.mkl.backend import Mkl
from orchestrator.backends.numpy.backend import Numpy
from orchestrator.backends.torch.backend import Torch
from orchestrator.engine.point import Point
from orchestrator.engine.runner import Compiled, Conditions, Runner
from orchestrator.masks.patterns import Absent
from orchestrator.measure.records import MeasureSettings
from orchestrator.ops.base import Op, Problem
from orchestrator.ops.gemm import Matmul
from orchestrator.ops.masked_matmul import has_transposed_i
from orchestrator.planning.planners import Csr, Dense, Tiles
from orchestrator.search.base import preferred
from orchestrator.search.steps import Proposal, Trial

_DENSE = Proposal(Dense(), {})
_SPARSE_LIBRARIES = Cusparse(), Mkl(), Torch(), Numpy()
# Whatever patience a sweep has, so that all sweeps share the choice.
_BRIEF = MeasureSettings(precision=0.05, min_samples=6, max_time=0.5)
_MOST_MULTIPLICATIONS = 2**30  # A larger product is tried at a part of its size.


class Baseline(NamedTuple):
    """It has no entry where the op has no baseline, and a trial where that has failed."""

    entry: Compiled | Trial | None
    name: str | None = None  # Where it was chosen.
    is_settled: bool = True  # False if a busy device has kept the choice from lasting.


class Baselines:
    """The dense library is chosen once for a device, dtype and shape, and so for a whole curve."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._choices: dict[object, asyncio.Task[tuple[Library, bool]]] = {}

    async def of(self, point: Point) -> Baseline:
        backend, problem = point.baseline, point.problem
        if not backend:
            return Baseline(None)
        if not point.dense_fits:
            return await self._sparse(point)
        name, is_settled = None, True
        if (
            isinstance(backend, Library)
            and len(rivals := backend.rivals(problem, point.device)) > 1
        ):
            mark = point.device, problem.dtype, (op := _dense_shape(problem))
            if mark not in self._choices:
                self._choices[mark] = asyncio.create_task(self._fastest(point, op, rivals))
            backend, is_settled = await self._choices[mark]
            name = backend.name_for(problem, point.device)
        return Baseline(
            await self._runner.compile(point, problem, backend, _DENSE), name, is_settled
        )

    async def _fastest(self, point: Point, op: Op, rivals: list[Library]) -> tuple[Library, bool]:
        problem, threads = op.problem(Absent(), point.dtype), point.request.options.measure.threads
        built = [await self._runner.compile(point, problem, rival, _DENSE) for rival in rivals]
        entries = [
            dataclasses.replace(e, is_baseline=True) for e in built if isinstance(e, Compiled)
        ]
        if len(entries) < len(rivals):
            return rivals[0], False
        settings = _BRIEF.model_copy(update={"threads": threads})
        found = await self._runner.measure(Conditions(point, problem, settings, "costs"), entries)
        trials = [entry.timed(found, place) for place, entry in enumerate(entries)]
        return rivals[trials.index(preferred(trials))], all(trial.is_lasting for trial in trials)

    async def _sparse(self, point: Point) -> Baseline:
        """Each routine is screened alone, since a large problem has no room for all at once."""
        problem, device = point.problem, point.device
        best, best_us, is_settled = Baseline(None), math.inf, True
        for library in (own for own in _SPARSE_LIBRARIES if not own.unsupported(problem, device)):
            for planner in (p for p in (Csr(), Tiles()) if not library.refusal(problem, device, p)):
                for params in library.shortlist(problem, device, planner) or [{}]:
                    proposal = Proposal(planner, params)
                    entry = await self._runner.compile(point, problem, library, proposal)
                    trial = await self._screened(point, entry, best_us)
                    is_settled &= trial.is_lasting
                    if trial.passed and (trial.us < best_us or not best.entry):
                        name = f"{library.library_name} {'csr' if planner == Csr() else 'bsr'}"
                        best, best_us = Baseline(entry, name), trial.us
        return best._replace(is_settled=is_settled)

    async def _screened(self, point: Point, entry: Compiled | Trial, best_us: float) -> Trial:
        if isinstance(entry, Trial):
            return entry
        return entry.timed(await self._runner.screen(point, entry, lambda: best_us, None), 0)


def _dense_shape(problem: Problem) -> Matmul:
    """A product without the masks, whose longest sides are halved until it is quick to time."""
    op, sizes = problem.op, problem.sizes
    sides = {"heads": op.output_shape()[0]} | {axis: sizes[axis] for axis in "mnk"}
    while math.prod(sides.values()) > _MOST_MULTIPLICATIONS:
        longest = "heads" if sides["heads"] > 1 else max(sides, key=sides.__getitem__)
        sides[longest] = -(-sides[longest] // 2)
    layout = op.layout if isinstance(op, Matmul) else "NN" if has_transposed_i(problem) else "NT"
    return Matmul.model_validate(sides | {"batch": 1, "layout": layout})
