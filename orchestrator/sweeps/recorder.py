"""Gets results into the cache, the result files and the outbox, from a thread of its own."""

import asyncio
import json
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Any

from orchestrator.engine.profile import SweepProfile
from orchestrator.engine.result import Result, Row
from orchestrator.executors.writer_pool import LongList, WriterPool
from orchestrator.report.charts import Progress
from orchestrator.search.base import Verdict
from orchestrator.store.store import Store, write_entries
from orchestrator.sweeps.point_files import PointFiles, Written
from orchestrator.sweeps.result_files import ResultFiles, tables, write_tables
from orchestrator.tracking.closing import SweepSummary, closing_record
from orchestrator.tracking.point_runs import PointRun
from orchestrator.tracking.records import RunRecord
from orchestrator.tracking.writer import RunWriter
from orchestrator.util.threads import in_thread

_MOST_WAITING = 1024
_BATCH = 64  # Results, for one process at a time.
_GATHERING_S = 0.5
_INTERRUPT_S = 1.5
_LONG_BACKLOG = 1000  # Runs. MLflow takes half a minute for so many.


class Recorder(AbstractContextManager["Recorder"]):
    """Takes the sweep's results without making it wait."""

    def __init__(
        self,
        writer: RunWriter,
        files: ResultFiles,
        point_files: PointFiles,
        store: Store,
        pool: WriterPool,
        profile: SweepProfile,
        warn: Callable[[str], None],
        keeps_verdicts: bool,
    ) -> None:
        self.writer, self._files, self._point_files = writer, files, point_files
        self._store, self._pool, self._profile, self._warn = store, pool, profile, warn
        store.defers_writes = bool(pool.size)
        self.rows: list[Row] = []
        self.verdicts: dict[int, Verdict] = {}
        self.failure: str | None = None  # Why the results' folder isn't whole.
        self._keeps_verdicts = keeps_verdicts
        self._progress: dict[int, list[tuple[int, float]]] = {}
        self._results: deque[tuple[PointRun, bool]] = deque()  # With whether they are logged.
        self._batches: deque[tuple[int, Future[Written]]] = deque()  # With their sizes.
        self._done = 0
        self._wake = threading.Event()
        self._summary: SweepSummary | None = None
        self._is_ending = self._closed = False
        self._thread = in_thread(self._serve)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """After `end`, this waits for the last of the work."""
        self._is_ending = True
        self._wake.set()
        try:
            if error is None:
                self._thread.result()
        finally:
            if not self._closed:  # MLflow may be hanging, so it gets little time.
                wait([self._thread], _INTERRUPT_S / 2)
                self.writer.interrupt(_INTERRUPT_S)
                self._store.write_deferred()
                self._files.close()
                write_tables(self._files.folder, self._sorted_rows(), {})

    def record(self, result: Result, row: Row, logged: bool = True) -> None:
        if self._thread.done():
            self._thread.result()
        self.rows.append(row)
        if self._keeps_verdicts:
            self.verdicts[result.point.index] = result.verdict
        if logged and result.cached:
            self.writer.post_cached(result, row)
        self._results.append((PointRun.of(result, row), logged and not result.cached))
        if not self._pool.size or len(self._results) == _BATCH * self._pool.size:
            self._wake.set()

    async def room(self, most: int = _MOST_WAITING) -> None:
        """Results can come faster than they are written."""
        while len(self.rows) - self._done > most and not self._thread.done():
            self._wake.set()
            await asyncio.sleep(0.02 if most else 0.005)

    def end(self, summary: SweepSummary) -> None:
        """No more results will come."""
        self._summary, self._is_ending = summary, True
        self._wake.set()

    @asynccontextmanager
    async def pause(self) -> AsyncIterator[None]:
        """Finish what is queued, and keep MLflow's writer idle until the block ends."""
        async with self.writer.pause():
            await self.room(0)
            yield

    def _serve(self) -> None:
        is_last = False
        while not is_last:
            self._wake.wait(_GATHERING_S)
            self._wake.clear()
            is_last = self._is_ending
            with self._profile.timing("recording"):
                self._write([self._results.popleft() for _ in range(len(self._results))])
                while self._batches and (is_last or self._batches[0][1].done()):
                    self._take(*self._batches.popleft())
        if self._summary:
            self._close(self._summary)

    def _write(self, results: list[tuple[PointRun, bool]]) -> None:
        """The cache comes first, since a run is made from its entries."""
        with self._store.deferred(self._pool.size) as shares:
            writes = [self._pool.submit(partial(write_entries, share)) for share in shares]
            for warning in (warning for write in writes for warning in write.result()):
                self._warn(warning)
        self._files.add([run.row for run, _ in results])
        for start in range(0, len(results), _BATCH):
            batch = results[start : start + _BATCH]
            written = self._pool.submit(partial(self._point_files.write, batch))
            self._batches.append((len(batch), written))

    def _take(self, count: int, batch: "Future[Written]") -> None:
        written = batch.result()
        for warning in written.warnings:
            self._warn(warning)
        self.failure = self.failure or written.failure
        self._progress |= written.progress
        self.writer.post(written.waiting)
        self._done += count

    def _close(self, summary: SweepSummary) -> None:
        folder, run = self._files.folder, self._pool.run
        if self.writer.backlog:  # The figures don't wait for MLflow.
            run(partial(write_tables, folder, self._sorted_rows(), {}))
        if (backlog := self.writer.backlog) > _LONG_BACKLOG and self.writer.parent_id:
            self._warn(
                f"the result files are written, and MLflow has yet to take {backlog:,} runs; "
                "after Ctrl-C, the next sweep in this workdir delivers them"
            )
        self.writer.catch_up()
        profile, rows = self._profile.record(), self._sorted_rows()
        failure = run(partial(write_tables, folder, rows, _timesheet(profile)))
        self.failure = failure or self.failure
        progress = None if self.writer.is_postponed else self._progress
        self.writer.close(partial(_closing_record, summary, rows, progress, profile))
        self._closed = True

    def _sorted_rows(self) -> list[Row]:
        for row in self.rows:
            row["run_id"] = self.writer.run_ids.get(row["point"])
        self.rows = sorted(self.rows, key=lambda row: row["point"])
        return LongList(self.rows)


def _timesheet(profile: dict[str, Any]) -> dict[str, bytes]:
    return {"timesheet.json": json.dumps(profile, indent=1).encode()}


def _closing_record(
    summary: SweepSummary,
    rows: list[Row],
    progress: Progress | None,
    profile: dict[str, Any],
    warn: Callable[[str], None],
) -> RunRecord:
    files = tables(rows) | _timesheet(profile)
    return closing_record(summary, rows, progress, profile, files, warn)
