"""Runs a sweep: from its agenda to results on disk, in MLflow and on the terminal."""

import asyncio
import itertools
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from orchestrator.conductor import Conductor
from orchestrator.errors import Status, UsageError
from orchestrator.files import writable_folder
from orchestrator.point import Request
from orchestrator.report.folder import own_folder
from orchestrator.report.tables import ResultFiles
from orchestrator.report.terminal import Terminal
from orchestrator.result import Row, succeeded
from orchestrator.roster import Roster
from orchestrator.settings import SweepSettings
from orchestrator.solver import settled
from orchestrator.space.agenda import Agenda
from orchestrator.store import epochs
from orchestrator.store.store import FOLDER, Store
from orchestrator.timesheet import Timesheet
from orchestrator.tracking import contents, letters
from orchestrator.tracking.closing import Ending
from orchestrator.tracking.courier import Courier
from orchestrator.tracking.outbox import Outbox
from orchestrator.tracking.recorder import Recorder


def run_sweep(
    settings: SweepSettings,
    agenda: Agenda,
    head: list[Request],
    folder: Path,
    arguments: list[str],
    timesheet: Timesheet,
    environment: dict[str, str],
) -> bool:
    """Whether it succeeded. `folder` gets the result files, and all jobs get `environment`."""
    workdir = Path(settings.workdir).expanduser().absolute()
    with ExitStack() as stack:
        terminal = stack.enter_context(Terminal())
        warn, ray = terminal.warn, stack.enter_context(ExitStack())
        with timesheet.timing("cluster_start"):
            roster = Roster(agenda, head, settings.cluster, ray, warn, environment)
        with timesheet.timing("planning"):
            key, store = roster.key, Store(workdir / FOLDER, warn)
        store.epoch = epochs.begin(store.root, key, settings.cache, dry=True)
        if agenda.settings.dry_run:
            terminal.dry_run(*_forecast(roster, store), agenda, roster.devices)
            return True

        writable_folder(workdir, "workdir")
        waits = "the same sweep is running in this workdir; this one waits for its end"
        repeats, kernels = partial(_repeats, roster, store), agenda.settings.kernels
        folder = stack.enter_context(own_folder(folder, key, kernels, repeats, warn))
        outbox = stack.enter_context(Outbox(workdir, key, lambda: warn(waits)))
        store.epoch = epochs.begin(store.root, key, settings.cache, dry=False)
        journal = outbox.journal(settings.mlflow_experiment, _opening(roster, store, arguments))
        courier = Courier(workdir, outbox, journal, store, warn)
        files = ResultFiles(folder, warn, kernels)
        with Recorder(courier, files, store, timesheet, warn) as recorder, ray:
            conductor = Conductor(roster, settings.cluster, store, recorder, terminal, timesheet)
            asyncio.run(conductor.run(agenda.settings.seconds))
            ending = Ending(
                journal.opening.name,
                list(head[0].swept),
                {} if agenda.adapts else conductor.shared or {},
                conductor.unfinished,
                agenda.best(),
            )
            recorder.end(ending)  # It draws its plots while Ray ends.
        if not ending.unfinished:
            epochs.end(store.root, key)
        terminal.summary(recorder.rows, ending.axes)
        terminal.ending(ending.unfinished, ending.best, agenda.settings.search.figure)
        if files.failure:
            raise UsageError(f"{files.failure}. Once there is room, the same command writes them")
        terminal.pointers(timesheet.record(), folder, courier.parent_id, courier.how_to_view)
    return ending.best is not None if agenda.adapts else succeeded(recorder.rows)


def _repeats(roster: Roster, store: Store, rows: list[Row]) -> bool:
    """Whether the cache gives the times of these rows again, as far as the points are known."""
    times = {row["point"]: row["time_us"] for row in rows if row["time_us"]}
    results = (settled(point, store) for point in roster.head if point.index in times)
    return all(found and found.row()["time_us"] == times[found.point.index] for found in results)


def _opening(roster: Roster, store: Store, arguments: list[str]) -> letters.Letter:
    tags = {letters.SWEEP: roster.key}
    if store.epoch.mode == "refresh":
        tags[letters.REFRESH] = str(store.epoch.since_ns)
    shared = contents.shared_params(roster.head) if roster.is_whole else {}
    return contents.opening_letter(roster.head[0], roster.axes, shared, arguments, tags)


def _forecast(roster: Roster, store: Store) -> tuple[Counter[str], Counter[str]]:
    """Points by what awaits them, and those that can't run by their cause.

    A search is followed as far as the cache has its points.
    """
    counts: Counter[str] = Counter()
    causes: Counter[str] = Counter()
    for point in itertools.chain(roster.head, filter(None, roster.more())):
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
        if roster.agenda.adapts:
            roster.agenda.tell(result.row())
    return counts, causes
