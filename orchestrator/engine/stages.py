"""What the runner sends to the cluster's CPUs. A worker imports this, and not the driver."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from orchestrator.backends.base import Candidate
from orchestrator.backends.compiler import Compiler
from orchestrator.ops.base import Problem
from orchestrator.planning.picture import plan_png
from orchestrator.runtime.build import Build

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """Its value, and the milliseconds that it took."""
    started = time.perf_counter()
    return work(), (time.perf_counter() - started) * 1e3


def generate(
    work: Callable[[], Candidate], drawn: Problem | None
) -> tuple[Candidate, float, bytes]:
    """With the milliseconds that it took, and its plan's picture if a problem is `drawn`."""
    candidate, generate_ms = timed(work)
    picture = plan_png(drawn, candidate.plan) if drawn and candidate.plan.projections else b""
    plan = dataclasses.replace(candidate.plan, projections={})
    return dataclasses.replace(candidate, plan=plan), generate_ms, picture


def build(candidate: Candidate) -> Build:
    if isinstance(candidate.backend, Compiler):
        candidate.backend.import_compiler(candidate.arch)
    made, compile_ms = timed(partial(candidate.backend.compile, candidate))
    return Build(dataclasses.replace(made.manifest, compile_ms=compile_ms), made.files)
