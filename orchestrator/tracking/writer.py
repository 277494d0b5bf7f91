"""Gets a sweep's results from the outbox to MLflow, in a thread that the sweep never waits for."""

import asyncio
import pickle
import threading
import time
import zlib
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import wait
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.engine.point import Point
from orchestrator.engine.result import Result, Row
from orchestrator.executors.writer_pool import WriterPool
from orchestrator.store.store import FOLDER
from orchestrator.tracking import contents
from orchestrator.tracking.location import tracking_uri
from orchestrator.tracking.outbox import Journal, Outbox
from orchestrator.tracking.point_runs import PointRun, Waiting, keep_all, kept
from orchestrator.tracking.process import MLFLOW, MlflowError, MlflowProcess, Warn
from orchestrator.tracking.records import Children, Expected, RunRecord
from orchestrator.util.threads import in_thread

_LONGEST_BACKOFF_S = 30
_BATCH = 32
_GAP_S = 0.02  # A step waits for such a gap in a row of timings.
_BATCH_END_S = 0.5  # A batch may hold the database's lock, so it gets this long to end.
# A server or PostgreSQL takes runs from several processes at once, which pays with such a backlog.
_BACKLOG_FOR_HELPERS, _FEWEST_HELPERS = 256, 3


class _Cached(NamedTuple):
    """A result that MLflow probably has, so its record is made only if it doesn't."""

    point: Point
    verdict_id: str
    verdict: bytes  # Packed, because a search's is large.
    row: Row


class RunWriter:
    """While MLflow fails it keeps trying, and what it never delivers stays in the outbox."""

    def __init__(
        self,
        workdir: Path,
        outbox: Outbox,
        journal: Journal,
        pool: WriterPool,
        warn: Warn,
        postponed: bool,
        logs_cached: bool = True,
    ) -> None:
        """If it is `postponed`, results only go into the outbox."""
        self._logs_cached = logs_cached
        self._workdir, self._outbox, self._journal = workdir, outbox, journal
        self._pool, self._warn, self.is_postponed = pool, warn, postponed
        self.run_ids: dict[int, str] = {}
        self.parent_id: str | None = None  # While MLflow works.
        self.how_to_view: str | None = None
        self._expected: Expected | None = None  # Once all points are known.
        self._has_earlier: bool | None = None  # None until MLflow is open, and after a failure.
        self._children: Children = {}  # Those that the parent had before.
        self._waiting: deque[Waiting] = deque()
        self._cached: deque[_Cached] = deque()
        self._in_delivery = 0
        is_file = tracking_uri(workdir).startswith("sqlite")
        count = 0 if is_file or not pool.size else max(_FEWEST_HELPERS, pool.size - 1)
        self._helpers = [MlflowProcess() for _ in range(count)]
        self._helpers_have_joined = False
        self._failures, self._due, self._pauses = 0, 0.0, 0
        self._batch_ends = self._gap_ends = 0.0
        self._is_ending = self._is_interrupted = False
        self._state = threading.Condition()
        self._thread = in_thread((lambda: None) if postponed else self._serve)

    @property
    def backlog(self) -> int:
        """The results that MLflow may not have yet."""
        return len(self._waiting) + len(self._cached) + self._in_delivery

    def planned(self, expected: Expected) -> None:
        with self._state:
            self._expected = expected
            self._state.notify_all()

    def post(self, waiting: list[Waiting]) -> None:
        """A few records that the outbox had no room for are kept, since a server may have some."""
        with self._state:
            for item in waiting:
                if isinstance(item, int) or len(self._waiting) < _BATCH:
                    self._waiting.append(item)
            self._state.notify_all()

    def post_cached(self, result: Result, row: Row) -> None:
        if self._logs_cached:
            packed = zlib.compress(pickle.dumps(result.verdict), 1)
            with self._state:
                self._cached.append(_Cached(result.point, result.verdict.id, packed, row))
                self._state.notify_all()

    @asynccontextmanager
    async def pause(self) -> AsyncIterator[None]:
        """MLflow's processes stand still until the block ends."""
        with self._state:
            self._pauses += 1
        try:
            while time.monotonic() < self._batch_ends:
                await asyncio.sleep(0.005)
            with ExitStack() as stack:
                for process in (MLFLOW, *self._helpers):
                    stack.enter_context(process.suspended())
                yield
        finally:
            with self._state:
                self._pauses -= 1
                self._gap_ends = time.monotonic() + _GAP_S
                self._state.notify_all()

    def catch_up(self) -> None:
        """No more results will come. MLflow gets one more try."""
        with self._state:
            self._is_ending, self._due, self._gap_ends = True, 0.0, 0.0
            self._state.notify_all()
        self._thread.result()
        while self._cached:
            self._resolve()

    def close(self, make: Callable[[Warn], RunRecord]) -> None:
        """`make` gives the parent's last record."""
        keep, is_kept = partial(_keep_closing, self._journal, make), False
        with suppress(MlflowError):
            if self.parent_id:
                closing: RunRecord | None = RunRecord("", "FINISHED")
                if is_kept := self._step("is_changed"):  # Or else it needs no new report.
                    closing = self._written(keep)
                self._step("close", closing)
                return self._journal.end()
        if self.is_postponed and not self._waiting:
            return self._journal.end()
        if self.is_postponed:
            MLFLOW.postponed.add(self._workdir)
        if not is_kept:
            self._written(keep)

    def interrupt(self, seconds: float) -> None:
        """Deliver for about so long, and close the parent as killed."""
        with self._state:
            self._is_interrupted = True
            self._state.notify_all()
        if not wait([self._thread], seconds).done:
            for process in (MLFLOW, *self._helpers):
                process.close()

    def _serve(self) -> None:
        last_try = False
        while not (last_try and self._has_earlier is None) and (step := self._await_step()):
            last_try = self._is_ending
            with suppress(MlflowError):
                step()
            self._batch_ends = 0.0
        for helper in self._helpers:
            helper.close()
        self._helpers = []
        if self._is_interrupted and self.parent_id:
            with suppress(MlflowError):
                self._deliver()
                self._step("close_as_killed")
                if not self._waiting:
                    self._journal.end()

    def _await_step(self) -> Callable[[], None] | None:
        """None once there will be no other."""
        with self._state:
            while not (step := self._next_step()):
                if self._is_interrupted or (self._is_ending and not self._pauses):
                    return None
                self._state.wait(_GAP_S if time.monotonic() < self._gap_ends + _GAP_S else 1)
            self._batch_ends = time.monotonic() + _BATCH_END_S * (step == self._deliver)
            return step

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
        expected = self._expected if self._has_earlier else None
        self.parent_id, self._children = self._step("attach", expected or {})
        if self._failures:
            self._warn("MLflow works again, and gets the results that were waiting")
        self._failures, self._helpers_have_joined = 0, False

    def _deliver(self) -> None:
        if len(self._waiting) < max(_BATCH, _BACKLOG_FOR_HELPERS * len(self._helpers)):
            self._resolve()
        if self._helpers and len(self._waiting) > _BACKLOG_FOR_HELPERS:
            self._join_helpers()
        batches = {MLFLOW: self._take(lambda _: True)}
        if self._helpers_have_joined:  # They don't know the runs that may have to be replaced.
            batches |= {helper: self._take(self._is_new) for helper in self._helpers}
        calls = {
            process: in_thread(partial(process.call, self._warn, "deliver", batch))
            for process, batch in batches.items()
            if batch
        }
        wait(calls.values())
        for process, call in reversed(calls.items()):
            count, run_ids = (0, {}) if call.exception() else call.result()
            self.run_ids |= run_ids
            self._waiting.extendleft(reversed(batches[process][count:]))
        self._in_delivery = 0
        for call in calls.values():
            self._tried(call.result)

    def _take(self, suits: Callable[[Waiting], bool]) -> list[Waiting]:
        batch: list[Waiting] = []
        while self._waiting and len(batch) < _BATCH and suits(self._waiting[0]):
            self._in_delivery += 1
            batch.append(self._waiting.popleft())
        return batch

    def _is_new(self, item: Waiting) -> bool:
        return isinstance(item, int) and item not in self._children

    def _join_helpers(self) -> None:
        if not self._helpers_have_joined:
            self._step("reopen")
            place = self._workdir, self._journal, self.parent_id
            calls = [in_thread(partial(h.call, self._warn, "join", *place)) for h in self._helpers]
            wait(calls)
            for call in calls:
                self._tried(call.result)
            self._helpers_have_joined = True

    def _resolve(self) -> None:
        """Finds the runs of some cached results, and has those made that MLflow lacks."""
        lacking: list[PointRun] = []
        end = time.monotonic() + _BATCH_END_S / 4
        while self._cached and len(lacking) < _BATCH and time.monotonic() < end:
            point, verdict_id, packed, row = self._cached.popleft()
            mark = contents.point_mark(point.key, contents.identity(point))
            child = self._children.get(point.index)
            if child and (child.mark, child.verdict) == (mark, verdict_id):
                self.run_ids[point.index] = child.id
            else:
                verdict = pickle.loads(zlib.decompress(packed))
                lacking.append(PointRun.of(Result(point, verdict, cached=True), row))
        if lacking:
            self.post(
                self._written(partial(keep_all, self._journal, self._workdir / FOLDER, lacking))
            )

    def _written(self, work: Callable[[], tuple[Any, list[str]]]) -> Any:
        value, warnings = self._pool.run(work)
        for warning in warnings:
            self._warn(warning)
        return value

    def _step(self, method: str, *arguments: object) -> Any:
        return self._tried(partial(MLFLOW.call, self._warn, method, *arguments))

    def _tried(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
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


def _keep_closing(
    journal: Journal, make: Callable[[Warn], RunRecord]
) -> tuple[RunRecord | None, list[str]]:
    """The record comes back only if the journal has no room for it."""
    warnings: list[str] = []
    record = make(warnings.append)
    return None if kept(journal, None, record, warnings) else record, warnings
