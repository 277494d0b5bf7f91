"""Delivers results to MLflow and to the result files, from a thread of its own.

MLflow takes seconds to import and open, which then overlap with the start of Ray.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from orchestrator.errors import Status, failure_of
from orchestrator.point import Point
from orchestrator.report.kernels import build_of, kernel_files
from orchestrator.report.tables import ResultFiles
from orchestrator.report.trials import trial_files
from orchestrator.result import Result, Row
from orchestrator.store.store import Store

if TYPE_CHECKING:
    from orchestrator.tracking.runs import SweepRun


@dataclass(frozen=True)
class SweepInfo:
    points: list[Point]
    known: list[Result]  # The results that are there before any work.
    arguments: list[str]
    workdir: Path
    experiment: str
    refresh: bool


class Recorder:
    def __init__(
        self, sweep: SweepInfo, store: Store, folder: Path, warn: Callable[[str], None]
    ) -> None:
        self._warn, self._store = warn, store
        self._files = ResultFiles(folder)
        self._run: SweepRun | None = None
        self._interrupted = self._ended = False
        self._thread = ThreadPoolExecutor(1, "recorder")
        self._jobs: list[Future[None]] = [self._thread.submit(self._open, sweep, store)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if not self._ended:
            self._interrupted = error is not None
            self.end()
        self._thread.shutdown()
        if error is None:
            for job in self._jobs:
                job.result()

    @property
    def rows(self) -> list[Row]:
        return self._files.rows

    @property
    def how_to_view(self) -> str | None:
        return self._run.how_to_view if self._run else None

    def record(self, result: Result, row: Row) -> None:
        self._jobs.append(self._thread.submit(self._record, result, row))

    def end(self) -> None:
        """No more results will come. Leaving the block waits for the last of the work."""
        self._ended = True
        self._jobs.append(self._thread.submit(self._close))

    @asynccontextmanager
    async def hush(self) -> AsyncIterator[None]:
        """Finish what is queued, and then do nothing until the block ends."""
        resume = threading.Event()
        drained = self._thread.submit(lambda: None)
        self._thread.submit(resume.wait)
        try:
            await asyncio.wrap_future(drained)
            yield
        finally:
            resume.set()

    def _open(self, sweep: SweepInfo, store: Store) -> None:
        with self._surviving_mlflow():
            from orchestrator.tracking.runs import SweepRun

            self._run = SweepRun(sweep, store)

    def _record(self, result: Result, row: Row) -> None:
        build = build_of(result.verdict.winner, self._store)
        trials, kernel = trial_files(result), kernel_files(result, build, self._store)
        files = trials | {f"kernel/{name}": content for name, content in kernel.items()}
        # After an interrupt only the files matter: the next run logs the rest from the cache.
        if self._run and not self._interrupted:
            with self._surviving_mlflow():
                row = row | {"run_id": self._run.log_point(result, row, build, files)}
        self._files.add(row)
        self._files.add_trials(result.point.index, trials)
        self._files.add_kernel(result.point.index, kernel)

    def _close(self) -> None:
        self._files.close()
        if self._run:
            with self._surviving_mlflow():
                self._run.close(self._files, self._interrupted)

    @contextmanager
    def _surviving_mlflow(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            cause = failure_of(error, Status.RUNTIME_ERROR).message[:300]
            self._warn(
                f"MLflow failed ({cause}). Measuring goes on; "
                "the same command logs the results from the cache once MLflow works."
            )
