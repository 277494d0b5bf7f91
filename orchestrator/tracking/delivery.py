"""Takes runs from the outbox to MLflow. This runs in a process of its own, which `writer` calls."""

import time
from pathlib import Path
from typing import Any

from sqlalchemy import event, exc, pool

from orchestrator.tracking.client import Client, is_refusal
from orchestrator.tracking.location import DATABASE, shown_cause
from orchestrator.tracking.outbox import Journal
from orchestrator.tracking.records import POINT, Expected, RunRecord
from orchestrator.tracking.runs import SweepRun, finish_leftover
from orchestrator.util.collector import freeze_objects

_BATCH_S = 0.25  # A CPU that is to be timed waits for the end of a batch.


class Delivery:
    """The state between the writer's calls. After any error, the writer opens it anew."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._openings = 0
        event.listen(pool.Pool, "checkout", self._drop_earlier_connection)

    def open(self, workdir: Path, experiment: str) -> str:
        """The command or address that shows the runs."""
        self._openings += 1
        self._client = Client(workdir, experiment)
        freeze_objects()
        if self._client.migrated:
            self.warnings.append(
                f"{workdir / DATABASE} was migrated for the installed MLflow, "
                "so an earlier MLflow no longer opens it"
            )
        return self._client.how_to_view

    def finish(self, workdir: Path, leftover: Journal) -> None:
        finish_leftover(Client(workdir, leftover.experiment), leftover, self._deliver)

    def look(self, journal: Journal) -> bool:
        """Whether an earlier command has made a parent for this sweep."""
        self._journal, self._run = journal, SweepRun(self._client, journal)
        return self._run.earlier is not None

    def attach(self, expected: Expected) -> tuple[str, dict[tuple[int, str | None, str], str]]:
        self._run.attach(expected)
        return self._run.id, self._run.held

    def deliver(self, waiting: list[int | RunRecord]) -> tuple[int, dict[int, str]]:
        """How many it has dealt with, and their runs. A number is a point in the journal."""
        run_ids, count, end = {}, 0, time.monotonic() + _BATCH_S
        while count < len(waiting) and time.monotonic() < end:
            item, count = waiting[count], count + 1
            record = self._journal.record(item) if isinstance(item, int) else item
            if record and (run_id := self._deliver(self._run, record)):
                run_ids[int(record.tags[POINT])] = run_id
        for point in run_ids:
            self._journal.drop(point)
        return count, run_ids

    def is_changed(self) -> bool:
        return self._run.changed

    def close(self, closing: RunRecord | None) -> None:
        self._run.close(closing)

    def _deliver(self, run: SweepRun, record: RunRecord) -> str | None:
        try:
            return run.deliver(record)
        except Exception as error:
            if not is_refusal(error):
                raise
            self.warnings.append(f"MLflow refuses the run of {record.name} ({shown_cause(error)})")
            run.drop_partial()
            return None

    def _drop_earlier_connection(self, _: object, connection: Any, proxy: object) -> None:
        """MLflow keeps its connections, whose file may have been deleted since the last sweep."""
        if connection.info.setdefault("opening", self._openings) != self._openings:
            raise exc.DisconnectionError


DELIVERY = Delivery()
