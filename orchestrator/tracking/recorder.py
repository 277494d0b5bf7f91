"""Delivers results to MLflow and to the result files, from a thread of its own.

MLflow takes seconds to import and open, which then overlap with the start of Ray.
"""

import asyncio
import json
import queue
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Self

from orchestrator.report.papers import Papers
from orchestrator.report.tables import ResultFiles
from orchestrator.report.trials import improvements, progress
from orchestrator.result import Result, Row
from orchestrator.store.store import Store
from orchestrator.threads import aside
from orchestrator.timesheet import Timesheet
from orchestrator.tracking.closing import Ending, closing_letter
from orchestrator.tracking.courier import Courier

if TYPE_CHECKING:
    from orchestrator.tracking.runs import Expected

# With more results waiting, their rows are written first and MLflow catches up later.
_HURRY = 16
_MOST_WAITING = 256
_INTERRUPT_S = 1.5


class Recorder:
    def __init__(
        self,
        courier: Courier,
        files: ResultFiles,
        store: Store,
        timesheet: Timesheet,
        warn: Callable[[str], None],
    ) -> None:
        self._courier, self._files, self._store, self._timesheet = courier, files, store, timesheet
        self._warn = warn
        self.rows: list[Row] = []
        self._progress: dict[int, list[tuple[int, float]]] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._interrupted = self._closed = False
        self._inbox.put(courier.open)
        self._thread = aside(self._serve)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """After `end`, this waits for the last of the work."""
        try:
            if error is None:
                self._thread.result()
        finally:
            if not self._closed:  # The thread may be waiting for a server, so it gets little time.
                self._interrupted = True
                self._inbox.put(lambda: None)
                wait([self._thread], _INTERRUPT_S)
                self._close_files()

    def planned(self, expected: "Expected") -> None:
        self._inbox.put(partial(setattr, self._courier, "expected", expected))

    def record(self, result: Result, row: Row, logged: bool = True) -> None:
        if self._thread.done():
            self._thread.result()
        self.rows.append(row)
        self._inbox.put(partial(self._record, Papers(result, self._store), row, logged))

    async def room(self) -> None:
        """Results from the cache can come faster than they are written."""
        while self._inbox.qsize() > _MOST_WAITING and not self._thread.done():
            await asyncio.sleep(0.02)

    def end(self, ending: Ending) -> None:
        """No more results will come."""
        self._inbox.put(partial(self._close, ending))

    @asynccontextmanager
    async def hush(self) -> AsyncIterator[None]:
        """Finish what is queued, and then do nothing until the block ends."""
        drained: Future[None] = Future()
        drained.set_running_or_notify_cancel()
        resume = threading.Event()

        def pause() -> None:
            drained.set_result(None)
            with self._timesheet.timing("recording", sign=-1):
                resume.wait()

        self._inbox.put(pause)
        try:
            while not (await asyncio.wait([asyncio.wrap_future(drained)], timeout=1))[0]:
                if self._thread.done():
                    self._thread.result()
            yield
        finally:
            resume.set()

    def _serve(self) -> None:
        busy = False
        while not (self._closed or self._interrupted):
            try:
                step = self._inbox.get(block=not busy, timeout=0.5)
            except queue.Empty:
                step = None
            with self._timesheet.timing("recording"):
                if step:
                    step()
                busy = self._inbox.empty() and not self._closed and self._courier.tend()
        if not self._closed:
            self._courier.close(None)

    def _record(self, papers: Papers, row: Row, logged: bool) -> None:
        if logged:
            self._courier.post(papers, row, hurried=self._inbox.qsize() > _HURRY)
        row["run_id"] = self._courier.run_ids.get(row["point"])
        self._files.add(row, papers)
        if papers.trials:
            self._progress[row["point"]] = improvements(
                progress(papers.result).get("best_time_us", [])
            )

    def _close(self, ending: Ending) -> None:
        self._courier.catch_up()
        timesheet = self._timesheet.record()
        files = self._close_files({"timesheet.json": json.dumps(timesheet, indent=1).encode()})
        self._courier.close(
            partial(closing_letter, ending, self.rows, self._progress, timesheet, files, self._warn)
        )
        self._closed = True

    def _close_files(self, further: dict[str, bytes] | None = None) -> dict[str, bytes]:
        for row in self.rows:
            row["run_id"] = self._courier.run_ids.get(row["point"])
        self.rows = sorted(self.rows, key=lambda row: row["point"])
        return self._files.close(self.rows, further or {})
