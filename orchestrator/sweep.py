"""Runs a sweep: from validated requests to results on disk, in MLflow and on the terminal."""

import asyncio
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import Field

from orchestrator.cluster.cluster import Cluster, ClusterSettings
from orchestrator.cluster.placement import choose_device
from orchestrator.component import Settings
from orchestrator.errors import UsageError
from orchestrator.measure import harness
from orchestrator.point import Point, Request
from orchestrator.report.terminal import Terminal
from orchestrator.result import Result, succeeded
from orchestrator.solver import Solver, settled
from orchestrator.store.store import Store
from orchestrator.tracking.recorder import Recorder, SweepInfo

# Points in flight for each job that the cluster can run: enough to keep it busy, and few enough
# that results come steadily and the driver's memory stays flat.
_POINTS_PER_SEAT = 3


class SweepSettings(Settings):
    """The keys that hold for all points."""

    cluster: ClusterSettings
    cache: Literal["use", "refresh"]
    workdir: str
    mlflow_experiment: str = Field(min_length=1, max_length=256)


def run_sweep(
    settings: SweepSettings, requests: list[Request], folder: Path, arguments: list[str]
) -> bool:
    """Whether the sweep succeeded. `folder` gets the result files."""
    refresh = settings.cache == "refresh"
    with ExitStack() as stack:
        terminal = stack.enter_context(Terminal(len(requests)))
        wants_gpus = any(request.options.device in ("auto", "cuda") for request in requests)
        ray = stack.enter_context(ExitStack())
        cluster = Cluster(settings.cluster, wants_gpus, ray)
        points = [
            Point(index, request, choose_device(request.options, cluster.nodes, terminal.warn))
            for index, request in enumerate(requests)
        ]
        workdir = _writable(Path(settings.workdir), "workdir")
        store = Store(workdir / "kernelsweep-cache", terminal.warn)
        known = [result for point in points if (result := settled(point, store, refresh))]
        done = {result.point.index for result in known}
        pending = [point for point in points if point.index not in done]
        terminal.start(points, len(pending))

        sweep = SweepInfo(points, known, arguments, workdir, settings.mlflow_experiment, refresh)
        folder = _writable(folder, "the results' folder")
        with Recorder(sweep, store, folder, terminal.warn) as recorder:

            def finish(result: Result) -> None:
                row = result.row()
                terminal.result(row)
                recorder.record(result, row)

            for result in known:
                finish(result)
            if pending:
                nodes = cluster.started()
                # Ray reads its environment on import, so this must come after the start.
                from orchestrator.cluster.scheduler import Scheduler

                scheduler = Scheduler(nodes, recorder.hush)
                first = pending[0]
                if all(point.device == first.device for point in pending):  # Or it could disturb.
                    imports = partial(harness.import_runtime, first.request.backend, first.device)
                    scheduler.warm_up(first.device, imports, first.request.options.timeout.measure)
                solver = Solver(scheduler, store, refresh, terminal.trial)
                asyncio.run(_solve(solver, pending, _POINTS_PER_SEAT * scheduler.capacity, finish))
            recorder.end()
            ray.close()  # While the recorder draws its plots.
        terminal.summary(recorder.rows, list(requests[0].swept), folder, recorder.how_to_view)
    return succeeded(recorder.rows)


async def _solve(
    solver: Solver, points: list[Point], lanes: int, finish: Callable[[Result], None]
) -> None:
    queue = iter(points)

    async def lane() -> None:
        for point in queue:
            finish(await solver.solve(point))

    await asyncio.gather(*(lane() for _ in range(lanes)))


def _writable(path: Path, what: str) -> Path:
    path = path.absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {what} {path}: {error.strerror}") from error
    if not os.access(path, os.W_OK):
        raise UsageError(f"cannot write to {what} {path}")
    return path
