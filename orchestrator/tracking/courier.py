"""Gets a sweep's results to MLflow: at once while that works, and through the outbox while not."""

import contextlib
import pickle
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.garbage import spare_imports
from orchestrator.point import Point
from orchestrator.report.papers import Papers
from orchestrator.result import Result, Row
from orchestrator.store.store import Store
from orchestrator.threads import aside
from orchestrator.tracking import contents
from orchestrator.tracking.letters import POINT, Letter
from orchestrator.tracking.location import DATABASE, shown_cause, tracking_uri
from orchestrator.tracking.outbox import Journal, Outbox

if TYPE_CHECKING:  # MLflow takes seconds to import, which the recorder's thread spends.
    from orchestrator.tracking.client import Client
    from orchestrator.tracking.runs import Expected, SweepRun

# How long opening may hold up the results. A local file is slow by work, and a server by absence.
_PATIENCE_FOR_FILE_S, _PATIENCE_FOR_SERVER_S = 60, 5
_LONGEST_PAUSE_S = 30
_FLUSH_S = 0.5  # Runs that come faster share a transaction.


class Courier:
    """It has no thread of its own. Call `tend` whenever there is time."""

    def __init__(
        self,
        workdir: Path,
        outbox: Outbox,
        journal: Journal,
        store: Store,
        warn: Callable[[str], None],
    ) -> None:
        self._workdir, self._outbox, self._journal = workdir, outbox, journal
        self._store, self._warn = store, warn
        self.run_ids: dict[int, str] = {}
        self.how_to_view: str | None = None
        self.expected: Expected | None = None  # Once all points are known.
        self._opening: Future[Client] | None = None
        self._found: SweepRun | None = None  # Until it is known whether it can be continued.
        self._run: SweepRun | None = None
        self._failures, self._due = 0, 0.0
        # Verdicts wait in packed form, because a search's is large.
        self._backlog: deque[tuple[Point, bytes, bool, Row]] = deque()
        self._kept: deque[int] = deque()  # The points in the journal.
        self._unflushed: list[Letter] = []
        self._flushed = 0.0

    @property
    def parent_id(self) -> str | None:
        return self._run.id if self._run else None

    def open(self) -> None:
        with self._surviving():
            self._opening = self._opening or self._start_client()
            is_file = tracking_uri(self._workdir).startswith("sqlite:")
            wait([self._opening], _PATIENCE_FOR_FILE_S if is_file else _PATIENCE_FOR_SERVER_S)
        # A full collection would stall the driver, and its devices, to go through MLflow's modules.
        spare_imports()
        self._connect()

    def post(self, papers: Papers, row: Row, hurried: bool) -> None:
        """When `hurried`, other results are waiting."""
        result = papers.result
        if self._run and not hurried:
            self._send(papers, row)
        else:
            verdict = zlib.compress(pickle.dumps(result.verdict), 1)
            self._backlog.append((result.point, verdict, result.cached, row))

    def tend(self) -> bool:
        """One step of catching up. Whether there was one."""
        self._connect()
        with self._surviving():
            self._flush(after_s=_FLUSH_S)
        if self._run and self._kept:
            with self._surviving():
                if letter := self._journal.letter(self._kept[0]):
                    self._deliver_own(letter)
                    self._flush()
                self._journal.drop(self._kept.popleft())
        elif self._backlog and (self._run or self._failures):
            point, verdict, cached, row = self._backlog.popleft()
            result = Result(point, pickle.loads(zlib.decompress(verdict)), cached)
            self._send(Papers(result, self._store), row)
        else:
            return False
        return True

    def catch_up(self) -> None:
        """No more results will come."""
        if not self._run and time.monotonic() > self._due - self._pause + 1:
            self.open()
        if not self._run and not self._failures:
            self._fail("it does not answer")
        self._due = float("inf")
        while self.tend():
            pass
        with self._surviving():
            self._flush()

    def close(self, closing: Callable[[], Letter] | None) -> None:
        """Without a letter, the sweep was interrupted."""
        if self._run:
            with self._surviving():
                self._run.close(closing)
                if not self._kept:
                    self._journal.end()
        if closing and not self._run:
            self._keep(None, closing())

    @property
    def _pause(self) -> float:
        return float(min(2 ** min(self._failures, 10) / 2, _LONGEST_PAUSE_S))

    def _start_client(self) -> "Future[Client]":
        from orchestrator.tracking.client import Client

        return aside(partial(Client, self._workdir, self._journal.experiment))

    def _connect(self) -> None:
        if self._run:
            return
        with self._surviving():
            if not (self._opening or self._found) and time.monotonic() > self._due:
                self._opening = self._start_client()
            if self._opening and self._opening.done():
                self._found, self._opening = self._look(self._opening.result()), None
            if self._found and (self.expected is not None or not self._found.earlier):
                self._found.attach(self.expected or {})
                self._run, self._found = self._found, None
                if self._failures:
                    self._warn("MLflow works again, and gets the results that were waiting")
                self._failures = 0

    def _look(self, client: "Client") -> "SweepRun":
        from orchestrator.tracking.client import Client
        from orchestrator.tracking.runs import SweepRun, finish_leftover

        if client.migrated:
            self._warn(
                f"{self._workdir / DATABASE} was migrated for the installed MLflow, "
                "so an earlier MLflow no longer opens it"
            )
        with contextlib.closing(self._outbox.leftovers()) as leftovers:
            for journal in leftovers:
                try:
                    same = journal.experiment == self._journal.experiment
                    its = client if same else Client(self._workdir, journal.experiment)
                    finish_leftover(its, journal, self._deliver)
                except Exception as error:
                    self._warn(f"{journal.folder} still waits for MLflow ({shown_cause(error)})")
        self.how_to_view = client.how_to_view
        return SweepRun(client, self._journal)

    def _send(self, papers: Papers, row: Row) -> None:
        point, verdict = papers.result.point, papers.result.verdict
        if self._run and (
            run_id := self._run.holding(point.index, contents.point_mark(point), verdict.id)
        ):
            self.run_ids[point.index] = run_id
            return
        letter = contents.point_letter(papers, row, self._store)
        if self._run:
            with self._surviving():
                self._deliver_own(letter)
        else:
            self._keep(point.index, letter)

    def _deliver_own(self, letter: Letter) -> None:
        assert self._run
        self._unflushed.append(letter)
        if run_id := self._deliver(self._run, letter):
            self.run_ids[int(letter.tags[POINT])] = run_id
        self._flush(after_s=_FLUSH_S)

    def _flush(self, after_s: float = 0) -> None:
        if self._run and self._unflushed and time.monotonic() >= self._flushed + after_s:
            self._run.flush()
            self._unflushed, self._flushed = [], time.monotonic()

    def _deliver(self, run: "SweepRun", letter: Letter) -> str | None:
        from orchestrator.tracking.client import is_refusal

        try:
            return run.deliver(letter)
        except Exception as error:
            if not is_refusal(error):
                raise
            self._warn(f"MLflow refuses the run of {letter.name} ({shown_cause(error)})")
            run.drop_strays()
            return None

    def _keep(self, point: int | None, letter: Letter) -> None:
        try:
            self._journal.keep(point, letter)
            self._kept += [] if point is None else [point]
        except OSError as error:
            self._warn(
                f"cannot keep results for MLflow in {self._journal.folder.parent}: "
                f"{error.strerror}. The same command logs them later."
            )

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._opening = None
            self._fail(shown_cause(error))

    def _fail(self, cause: str) -> None:
        if not self._failures:
            self._warn(
                f"MLflow failed ({cause}). Measuring goes on, and the results are delivered "
                "once it works: by this sweep, or by the next one in this workdir."
            )
        self._run = self._found = None
        for letter in self._unflushed:
            self.run_ids.pop(point := int(letter.tags[POINT]), None)
            if point not in self._kept:
                self._keep(point, letter)
        self._unflushed = []
        self._failures += 1
        self._due = max(self._due, time.monotonic() + self._pause)
