"""Runs a sweep: from its sampler to results on disk, in MLflow and on the terminal."""

import itertools
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from orchestrator.engine.profile import SweepProfile
from orchestrator.engine.result import Row, succeeded
from orchestrator.engine.solver import settled
from orchestrator.executors.local import end_workers
from orchestrator.executors.writer_pool import WriterPool
from orchestrator.masks.function import cache_masks_in
from orchestrator.search.base import Verdict
from orchestrator.store import epochs
from orchestrator.store.store import FOLDER, Store
from orchestrator.sweeps.loop import SweepLoop
from orchestrator.sweeps.point_files import PointFiles
from orchestrator.sweeps.points import HEAD, GridSampler, SweepPoints
from orchestrator.sweeps.progress import SweepProgress
from orchestrator.sweeps.recorder import Recorder
from orchestrator.sweeps.result_files import ResultFiles, own_folder
from orchestrator.sweeps.terminal import Terminal, TuningTerminal
from orchestrator.tracking import contents, records
from orchestrator.tracking.closing import SweepSummary
from orchestrator.tracking.outbox import Outbox
from orchestrator.tracking.process import MLFLOW
from orchestrator.tracking.writer import RunWriter
from orchestrator.util.devices import usable_cpus
from orchestrator.util.errors import Status, UsageError
from orchestrator.util.files import writable_folder
from orchestrator.util.threads import run_to_end

# Who runs it. `tuned` wants one kernel soon, so it prints little and leaves MLflow for later.
# `tune` prints as little, and waits for MLflow only if it has something to measure.
Invocation = Literal["command", "sweep", "tune", "tuned"]
_MOST_WRITERS = 8


@dataclass(frozen=True)
class Finished:
    """What a sweep gives its caller."""

    succeeded: bool
    rows: list[Row] = field(default_factory=list)
    name: str = ""
    run_id: str | None = None  # Of its parent run.
    key: str = ""  # By which that run is found later.
    verdicts: dict[int, Verdict] = field(default_factory=dict)  # By point, for `tune`.


def run_sweep(
    sampler: GridSampler,
    folder: Path,
    arguments: list[str],
    environment: dict[str, str],
    how: Invocation,
) -> Finished:
    """`folder` gets the result files, and all jobs get `environment`."""
    profile = SweepProfile(whole_process=how == "command")
    with profile.timing("planning"):
        head = sampler.head()
    settings = sampler.factory.settings
    workdir = Path(settings.workdir).expanduser().absolute()
    with ExitStack() as stack:
        terminal = stack.enter_context(TuningTerminal() if how in ("tune", "tuned") else Terminal())
        warn, executor = terminal.warn, stack.enter_context(ExitStack())
        store = Store(workdir / FOLDER, warn)
        if workdir.is_dir() or not sampler.settings.dry_run:
            cache_masks_in(store)
        with profile.timing("cluster_start"):
            points = SweepPoints(sampler, head, settings.cluster, executor, warn, environment)
        with profile.timing("planning"):
            key = points.key
        store.epoch = epochs.begin(store.root, key, settings.cache, dry=True)
        if sampler.settings.dry_run:
            terminal.dry_run(*_forecast(points, store), sampler, points.devices)
            return Finished(True)
        writable_folder(workdir, "workdir")
        waits = "the same sweep is running in this workdir; this one waits for its end"
        repeats, kernels = partial(_repeats, points, store), sampler.settings.kernels
        folder = folder if how == "command" else workdir / folder
        folder = stack.enter_context(own_folder(folder, key, kernels, repeats, warn))
        outbox = stack.enter_context(Outbox(workdir, key, lambda: warn(waits)))
        if how == "command":  # No further sweep will want them warm.
            stack.callback(end_processes)
        store.epoch = epochs.begin(store.root, key, settings.cache, dry=False)
        journal = outbox.journal(settings.mlflow_experiment, _opening(points, store, arguments))
        is_cached = how == "tune" and all(store.verdict(point.key) for point in points.head)
        postponed, logs_cached = how == "tuned" or is_cached, how != "tuned"
        pool = stack.enter_context(WriterPool(_writers(points), warn))
        writer = RunWriter(workdir, outbox, journal, pool, warn, postponed, logs_cached)
        progress = SweepProgress(workdir, key, journal.opening.name, folder, writer, profile)
        files = ResultFiles(folder, warn), PointFiles(folder, kernels, workdir / FOLDER, journal)
        recorder = Recorder(writer, *files, store, pool, profile, warn, how == "tune")
        with progress, recorder, executor:
            loop = SweepLoop(points, settings.cluster, store, recorder, terminal, profile, progress)
            run_to_end(loop.run(sampler.settings.seconds))
            summary = SweepSummary(
                journal.opening.name,
                list(head[0].swept),
                {} if sampler.adapts else loop.shared or {},
                loop.unfinished,
                sampler.best(),
            )
            recorder.end(summary)  # It draws its plots while Ray ends.
        if not summary.unfinished:
            epochs.end(store.root, key)
        terminal.summary(recorder.rows, summary, sampler.settings.search.figure)
        if recorder.failure:
            raise UsageError(
                f"{recorder.failure}. Once there is room, the same command writes them"
            )
        terminal.pointers(profile.record(), folder, writer.parent_id, writer.how_to_view)
    is_good = summary.best is not None if sampler.adapts else succeeded(recorder.rows)
    return Finished(is_good, recorder.rows, summary.name, writer.parent_id, key, recorder.verdicts)


def end_processes() -> None:
    """Those that stay warm from sweep to sweep: the local workers, and MLflow's."""
    with MLFLOW.sweep_lock:
        end_workers()
        MLFLOW.deliver_postponed()
        MLFLOW.close()


def _writers(points: SweepPoints) -> int:
    """Starting one takes longer than writing all of a small sweep's files."""
    is_large = points.sampler.most > HEAD or len(points.executor.nodes) > 1
    return min(max(1, usable_cpus() // 2), _MOST_WRITERS) if is_large else 0


def _repeats(points: SweepPoints, store: Store, rows: list[Row]) -> bool:
    """Whether the cache gives the times of these rows again, as far as the points are known."""
    times = {row["point"]: row["time_us"] for row in rows if row["time_us"]}
    results = (settled(point, store) for point in points.head if point.index in times)
    return all(found and found.row()["time_us"] == times[found.point.index] for found in results)


def _opening(points: SweepPoints, store: Store, arguments: list[str]) -> records.RunRecord:
    tags = {records.SWEEP: points.key}
    if store.epoch.mode == "refresh":
        tags[records.REFRESH] = str(store.epoch.since_ns)
    shared = contents.shared_params(map(contents.identity, points.head)) if points.is_whole else {}
    return contents.opening_record(points.head[0], points.axes, shared, arguments, tags)


def _forecast(points: SweepPoints, store: Store) -> tuple[Counter[str], Counter[str]]:
    """Points by what awaits them, and those that can't run by their cause.

    A search is followed as far as the cache has its points.
    """
    counts: Counter[str] = Counter()
    causes: Counter[str] = Counter()
    for point in itertools.chain(points.head, filter(None, points.more())):
        if not (result := settled(point, store)):
            counts["new"] += 1
            continue
        failure = result.verdict.failure
        if failure and failure.status is Status.UNSUPPORTED:
            kind = "unsupported"
        else:
            kind = "cached" if result.cached else "too large"
        counts[kind] += 1
        if failure and kind == "cached":
            counts["cached failures"] += 1
        elif failure:
            causes[f"{kind}: {failure.message}"] += 1
        if points.sampler.adapts:
            points.sampler.tell(result.row())
    return counts, causes
