"""Finds the first configuration of a user's kernel that works, which the others are measured by.

It shows which outputs the kernel reads. Where there is no reference, its outputs stand in for one.
"""

import dataclasses
import itertools
import math
from dataclasses import dataclass

from orchestrator.engine.point import Point
from orchestrator.engine.runner import Compiled, Runner
from orchestrator.kernels.common.space import Params
from orchestrator.measure.records import StandIn
from orchestrator.ops.custom.given import Given
from orchestrator.planning.planners import Tiles
from orchestrator.search.steps import Proposal
from orchestrator.util.errors import Failure

# These are tried one after the other, and a failure on the device costs a new process.
_MOST_BUILDS, _MOST_RUNS = 64, 8


@dataclass(frozen=True)
class Found:
    """What a point's kernels are measured by. All of it is empty for an op of ours."""

    stand_in: StandIn | None = None
    params: Params | None = None  # Of the configuration, if it stands in for a reference.
    failure: Failure | None = None  # Why no kernel of the point can be checked.


async def find_stand_in(runner: Runner, point: Point) -> Found:
    problem, backend, planner = point.problem, point.request.backend, Tiles()
    if not isinstance(op := problem.op, Given):
        return Found()
    configs = list(itertools.islice(backend.space(problem, point.device, planner), _MOST_BUILDS))
    failures: list[Failure] = []
    runs = 0
    for params in configs or [{}]:
        entry = await runner.compile(point, problem, backend, Proposal(planner, params))
        if isinstance(entry, Compiled):
            key, runs = entry.candidate.key, runs + 1
            trying = StandIn(key, entry.runnable)
            measurement = await runner.screen(point, entry, lambda: math.inf, trying)
            if not isinstance(outcome := measurement.outcomes[0], Failure):
                runnable = None if op.has_reference else entry.runnable
                stand_in = StandIn(key, runnable, measurement.updates)
                return Found(stand_in, None if op.has_reference else params)
            runner.remember(point, entry.candidate, outcome)
        else:
            outcome = entry.outcome
        assert isinstance(outcome, Failure)
        failures.append(outcome)
        if failures[0].is_usage:
            return Found(failure=outcome)
        if runs == _MOST_RUNS:
            break
    if op.has_reference:  # Each kernel then shows for itself which outputs it reads.
        return Found()
    message = f"without a reference, one of the first {len(failures)} configurations must work"
    transient = any(failure.transient for failure in failures)
    first = dataclasses.replace(failures[0], transient=transient)
    if len(failures) == len(configs or [{}]) < _MOST_BUILDS:
        return Found(failure=first)
    return Found(failure=dataclasses.replace(first, message=f"{message}: {first.message}"))
