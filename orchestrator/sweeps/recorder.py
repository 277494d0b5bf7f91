"""Writes results to the result files and to the outbox, from a thread of its own."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from concurrent.futures import wait
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from queue import SimpleQueue

from orchestrator.engine.profile import SweepProfile
from orchestrator.engine.result import Result, Row
from orchestrator.report.artifacts import Artifacts
from orchestrator.report.trials import improvements, progress
from orchestrator.search.base import Verdict
from orchestrator.store.store import Store
from orchestrator.sweeps.result_files import ResultFiles
from orchestrator.tracking.closing import SweepSummary, closing_record
from orchestrator.tracking.writer import RunWriter
from orchestrator.util.threads import in_thread

_MOST_WAITING = 256
_INTERRUPT_S = 1.5


class Recorder(AbstractContextManager["Recorder"]):
    """Takes the sweep's results without making it wait."""

    def __init__(
        self,
        writer: RunWriter,
        files: ResultFiles,
        store: Store,
        profile: SweepProfile,
        warn: Callable[[str], None],
        keeps_verdicts: bool,
    ) -> None:
        self.writer, self._files, self._store = writer, files, store
        self._profile, self._warn = profile, warn
        self.rows: list[Row] = []
        self.verdicts: dict[int, Verdict] = {}
        self._keeps_verdicts = keeps_verdicts
        self._progress: dict[int, list[tuple[int, float]]] = {}
        self._steps: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._given = self._done = 0
        self._closed = False
        self._thread = in_thread(self._serve)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """After `end`, this waits for the last of the work."""
        self._steps.put(None)
        try:
            if error is None:
                self._thread.result()
        finally:
            if not self._closed:  # MLflow may be hanging, so it gets little time.
                wait([self._thread], _INTERRUPT_S / 2)
                self.writer.interrupt(_INTERRUPT_S)
                self._close_files({})

    def record(self, result: Result, row: Row, logged: bool = True) -> None:
        self.rows.append(row)
        if self._keeps_verdicts:
            self.verdicts[result.point.index] = result.verdict
        self._give(partial(self._record, Artifacts(result, self._store), row, logged))

    async def room(self, most: int = _MOST_WAITING) -> None:
        """Results from the cache can come faster than they are written."""
        while self._given - self._done > most and not self._thread.done():
            await asyncio.sleep(0.005)

    def end(self, summary: SweepSummary) -> None:
        """No more results will come."""
        self._give(partial(self._close, summary))

    @asynccontextmanager
    async def pause(self) -> AsyncIterator[None]:
        """Finish what is queued, and keep MLflow's writer idle until the block ends."""
        async with self.writer.pause():
            await self.room(0)
            yield

    def _give(self, step: Callable[[], None]) -> None:
        if self._thread.done():
            self._thread.result()
        self._given += 1
        self._steps.put(step)

    def _serve(self) -> None:
        while step := self._steps.get():
            with self._profile.timing("recording"):
                step()
            self._done += 1

    def _record(self, artifacts: Artifacts, row: Row, logged: bool) -> None:
        self._files.add(row, artifacts)
        if logged:
            self.writer.post(artifacts, row)
        if artifacts.trials:
            best = progress(artifacts.result).get("best_time_us", [])
            self._progress[row["point"]] = improvements(best)

    def _close(self, summary: SweepSummary) -> None:
        self.writer.catch_up()
        profile = self._profile.record()
        files = self._close_files({"timesheet.json": json.dumps(profile, indent=1).encode()})
        progress = None if self.writer.is_postponed else self._progress
        closing = partial(closing_record, summary, self.rows, progress, profile, files, self._warn)
        self.writer.close(closing)
        self._closed = True

    def _close_files(self, further: dict[str, bytes]) -> dict[str, bytes]:
        for row in self.rows:
            row["run_id"] = self.writer.run_ids.get(row["point"])
        self.rows = sorted(self.rows, key=lambda row: row["point"])
        return self._files.close(self.rows, further)
