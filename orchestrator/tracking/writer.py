"""Gets a sweep's results to MLflow. Each goes into the outbox, and a thread takes it from there."""

import asyncio
import pickle
import threading
import time
import zlib
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import wait
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.engine.point import Point
from orchestrator.engine.result import Result, Row
from orchestrator.report.artifacts import Artifacts
from orchestrator.store.store import Store
from orchestrator.tracking import contents
from orchestrator.tracking.location import tracking_uri
from orchestrator.tracking.outbox import Journal, Outbox
from orchestrator.tracking.process import MLFLOW, MlflowError
from orchestrator.tracking.records import Expected, RunRecord
from orchestrator.util.threads import in_thread

# How long one step may hold up the sweep. A local file is slow by work, and a server by absence.
_PATIENCE_FOR_FILE_S, _PATIENCE_FOR_SERVER_S = 120, 35
_LONGEST_BACKOFF_S = 30
_BATCH = 32
_GAP_S, _LONGEST_WAIT_S = 0.02, 1  # A step waits for a gap in a row of timings, but not for long.


class _Cached(NamedTuple):
    """A result that MLflow probably has, so its record is made only if it doesn't."""

    point: Point
    verdict: bytes  # Packed, because a search's is large.
    row: Row


class RunWriter:
    """While MLflow fails it keeps trying, and what it never delivers stays in the outbox."""

    def __init__(
        self,
        workdir: Path,
        outbox: Outbox,
        journal: Journal,
        store: Store,
        warn: Callable[[str], None],
        postponed: bool,
        logs_cached: bool = True,
    ) -> None:
        """If it is `postponed`, results only go into the outbox."""
        self._logs_cached = logs_cached
        self._workdir, self._outbox, self._journal = workdir, outbox, journal
        self._store, self._warn, self.is_postponed = store, warn, postponed
        self.run_ids: dict[int, str] = {}
        self.parent_id: str | None = None  # While MLflow works.
        self.how_to_view: str | None = None
        self._call = partial(MLFLOW.call, warn)
        self._expected: Expected | None = None  # Once all points are known.
        self._has_earlier: bool | None = None  # None until MLflow is open, and after a failure.
        self._held: dict[tuple[int, str | None, str], str] = {}
        self._waiting: deque[int | RunRecord] = deque()  # A number is a point in the journal.
        self._cached: deque[_Cached] = deque()
        self._failures, self._due, self._pauses = 0, 0.0, 0
        self._busy_since: float | None = None
        self._step_ended = self._gap_ends = 0.0
        self._is_ending = self._is_interrupted = False
        self._state = threading.Condition()
        self._thread = in_thread((lambda: None) if postponed else self._serve)

    def planned(self, expected: Expected) -> None:
        with self._state:
            self._expected = expected
            self._state.notify_all()

    def post(self, artifacts: Artifacts, row: Row) -> None:
        result = artifacts.result
        if not result.cached:
            self._keep(result.point.index, contents.point_record(artifacts, row, self._store))
        elif self._logs_cached:
            verdict = zlib.compress(pickle.dumps(result.verdict), 1)
            self._cached.append(_Cached(result.point, verdict, row))
        with self._state:
            self._state.notify_all()

    @asynccontextmanager
    async def pause(self) -> AsyncIterator[None]:
        """Let the step that is under way end, and start no other until the block ends."""
        with self._state:
            self._pauses += 1
        try:
            while self._busy_since and not self._is_stuck():
                await asyncio.sleep(0.005)
            yield
        finally:
            with self._state:
                self._pauses -= 1
                self._gap_ends = min(time.monotonic() + _GAP_S, self._step_ended + _LONGEST_WAIT_S)
                self._state.notify_all()

    def catch_up(self) -> None:
        """No more results will come. MLflow gets one more try."""
        with self._state:
            self._is_ending, self._due, self._gap_ends = True, 0.0, 0.0
            self._state.notify_all()
        self._thread.result()
        while self._cached:
            self._resolve(self._cached.popleft())

    def close(self, closing: Callable[[], RunRecord]) -> None:
        record = None
        with suppress(MlflowError):
            if self.parent_id:
                # A parent that has not changed needs no new report.
                record = closing() if self._step("is_changed") else RunRecord("", "FINISHED")
                self._step("close", record)
                return self._journal.end()
        if self.is_postponed and not self._waiting:
            return self._journal.end()
        if self.is_postponed:
            MLFLOW.postponed.add(self._workdir)
        self._keep(None, record if record and record.files else closing())

    def interrupt(self, seconds: float) -> None:
        """Deliver for about so long, and close the parent as killed."""
        with self._state:
            self._is_interrupted = True
            self._state.notify_all()
        if not wait([self._thread], seconds).done:
            MLFLOW.close()

    def _serve(self) -> None:
        last_try = False
        while not self._is_interrupted and not (last_try and self._has_earlier is None):
            with self._state:
                self._busy_since, self._step_ended = None, time.monotonic()
                while not (step := self._next_step()):
                    if self._is_interrupted or (self._is_ending and not self._pauses):
                        return self._end_as_killed()
                    self._state.wait(_GAP_S if time.monotonic() < self._gap_ends + _GAP_S else 1)
                self._busy_since, last_try = time.monotonic(), self._is_ending
            with suppress(MlflowError):
                step()
        self._busy_since = None
        self._end_as_killed()

    def _end_as_killed(self) -> None:
        if self._is_interrupted and self.parent_id:
            with suppress(MlflowError):
                self._deliver()
                self._step("close", None)
                if not self._waiting:
                    self._journal.end()

    def _next_step(self) -> Callable[[], None] | None:
        if self._pauses or self._is_interrupted or time.monotonic() < self._gap_ends:
            return None
        if self._has_earlier is None:
            return self._open if time.monotonic() >= self._due else None
        if not self.parent_id:  # Whether an earlier parent can be continued depends on all points.
            is_known = self._expected is not None or self._is_ending or not self._has_earlier
            return self._attach if is_known else None
        return self._deliver if self._waiting or self._cached else None

    def _open(self) -> None:
        self.how_to_view = self._step("open", self._workdir, self._journal.experiment)
        MLFLOW.finish_leftovers(self._workdir, self._outbox, self._warn)
        self._has_earlier = self._step("look", self._journal)

    def _attach(self) -> None:
        self.parent_id, self._held = self._step("attach", self._expected or {})
        if self._failures:
            self._warn("MLflow works again, and gets the results that were waiting")
        self._failures = 0

    def _deliver(self) -> None:
        for _ in range(min(_BATCH, len(self._cached)) * (len(self._waiting) < _BATCH)):
            self._resolve(self._cached.popleft())
        if batch := [self._waiting[at] for at in range(min(_BATCH, len(self._waiting)))]:
            count, run_ids = self._step("deliver", batch)
            self.run_ids |= run_ids
            for _ in range(count):
                self._waiting.popleft()

    def _resolve(self, cached: _Cached) -> None:
        point, verdict = cached.point, pickle.loads(zlib.decompress(cached.verdict))
        if run_id := self._held.get((point.index, contents.point_mark(point), verdict.id)):
            self.run_ids[point.index] = run_id
        else:
            artifacts = Artifacts(Result(point, verdict, cached=True), self._store)
            self._keep(point.index, contents.point_record(artifacts, cached.row, self._store))

    def _keep(self, point: int | None, record: RunRecord) -> None:
        try:
            self._journal.keep(point, record)
            self._waiting += [] if point is None else [point]
        except OSError as error:
            if point is not None and len(self._waiting) < _BATCH:  # A server may still have room.
                self._waiting.append(record)
            self._warn(
                f"cannot keep results for MLflow in {self._journal.folder.parent}: "
                f"{error.strerror}. The same command logs those that it misses."
            )

    def _step(self, method: str, *arguments: object) -> Any:
        try:
            return self._call(method, *arguments)
        except MlflowError as error:
            if not (self._failures or self._is_interrupted):
                self._warn(
                    f"MLflow failed ({error}). Measuring goes on, and the results are delivered "
                    "once it works: by this sweep, or by the next one in this workdir."
                )
            self.parent_id, self._has_earlier, self._failures = None, None, self._failures + 1
            backoff_s = min(2 ** min(self._failures, 10) / 2, _LONGEST_BACKOFF_S)
            self._due = 0.0 if self._is_ending else time.monotonic() + backoff_s
            raise

    def _is_stuck(self) -> bool:
        """A server that has not answered since it failed, or for long, is not waited for."""
        patience = 0 if self._failures else _PATIENCE_FOR_SERVER_S
        if tracking_uri(self._workdir).startswith("sqlite:"):
            patience = _PATIENCE_FOR_FILE_S
        return time.monotonic() - (self._busy_since or 0) > patience
