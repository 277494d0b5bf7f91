"""Counts a sweep's results, and keeps its status file up to date."""

import os
import platform
import threading
import time
from collections import Counter, deque
from contextlib import AbstractContextManager
from pathlib import Path

from orchestrator.engine.profile import SweepProfile
from orchestrator.engine.result import Row
from orchestrator.sweeps import status
from orchestrator.sweeps.status import DeviceStatus, SweepStatus
from orchestrator.tracking.writer import RunWriter
from orchestrator.util.errors import Status
from orchestrator.util.files import shown_path
from orchestrator.util.threads import in_thread

_RECENT_RESULTS = 4096  # The time that is left goes by their rate.


class SweepProgress(AbstractContextManager["SweepProgress"]):
    """The loop tells it what happens, and a thread writes that down."""

    def __init__(
        self,
        workdir: Path,
        sweep: str,
        name: str,
        folder: Path,
        writer: RunWriter,
        profile: SweepProfile,
    ) -> None:
        self._workdir, self._sweep, self._name, self._folder = workdir, sweep, name, folder
        self._writer, self._profile = writer, profile
        earlier = status.status_of(workdir, sweep)
        # An earlier command has finished the points before this one.
        self.resumes_at = earlier.first_unfinished if earlier and earlier.left else 0
        self.total, self.is_planned, self.is_measured = 0, False, False
        self._next_point = self.resumes_at
        self._unfinished: set[int] = set()
        self._counts: Counter[str] = Counter()
        self._result_times: deque[float] = deque(maxlen=_RECENT_RESULTS)
        self._started, self._ended = time.time() - profile.elapsed, threading.Event()
        status.drop_oldest(workdir)
        self._thread = in_thread(self._serve)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._ended.set()
        self._thread.result()
        now = self._status()
        now.state = "stopped" if error or now.left else "finished"
        now.write(self._workdir, self._sweep)

    def planned(self, point: int, is_to_run: bool) -> None:
        self._next_point = max(self._next_point, point + 1)
        if is_to_run:
            self._unfinished.add(point)

    def result(self, row: Row) -> None:
        kinds = {Status.OK: "ok", Status.UNSUPPORTED: "unsupported"}
        self._counts[kinds.get(row["status"], "failed")] += 1
        self._counts["cached"] += row["cached"]
        if row["point"] in self._unfinished:
            self._unfinished.remove(row["point"])
            self._result_times.append(time.monotonic())

    def _serve(self) -> None:
        while not self._ended.wait(status.EVERY_S if self.total else 0.1):
            self._status().write(self._workdir, self._sweep)

    def _status(self) -> SweepStatus:
        counts, clocks = self._counts, list(self._profile.devices)
        return SweepStatus(
            name=self._name,
            run_id=self._writer.parent_id,
            folder=shown_path(self._folder),
            host=platform.node(),
            pid=os.getpid(),
            started=self._started,
            updated=time.time(),
            state="logging" if self.is_measured else "running",
            total=self.total,
            is_planned=self.is_planned,
            ok=counts["ok"],
            cached=counts["cached"],
            failed=counts["failed"],
            unsupported=counts["unsupported"],
            waiting_for_mlflow=self._writer.backlog,
            seconds_left=self._seconds_left(),
            first_unfinished=min(self._unfinished, default=self._next_point),
            devices=[
                DeviceStatus(host=c.host, model=c.model, jobs=c.jobs, busy=c.busy_share)
                for c in clocks
            ],
        )

    def _seconds_left(self) -> float | None:
        """Points that aren't planned yet count as new, unless an earlier command finished them."""
        if (count := len(self._result_times)) < 2:
            return None
        new = len(self._unfinished) + max(0, self.total - self._next_point)
        done = self._counts.total() - self._counts["cached"]
        # The earlier points are looked up while the devices work.
        return max(
            new * (time.monotonic() - self._result_times[0]) / (count - 1),
            (self.total - done - new) * (time.time() - self._started) / done,
        )
