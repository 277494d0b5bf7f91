"""Takes records from the outbox to MLflow, in the process that `writer` calls.

A sweep is a parent run and a point is a child run. The same sweep continues its parent.
"""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlflow.entities import Run
from sqlalchemy import event, exc, pool

from orchestrator.tracking import records
from orchestrator.tracking.client import Client, is_refusal
from orchestrator.tracking.location import DATABASE, shown_cause
from orchestrator.tracking.outbox import Journal
from orchestrator.tracking.records import POINT, Child, Children, Expected, RunRecord
from orchestrator.util.imports import freeze_objects
from orchestrator.util.keys import digest

_BATCH_S = 0.25  # A CPU that is to be timed waits for the end of a batch.
_LEFTOVER_BATCH = 16


class SweepRun:
    """The parent run of one sweep, and the children that it has."""

    def __init__(self, client: Client, journal: Journal, open_parent: str = "") -> None:
        """It only looks for the parent. After any error, make a new one of these.

        With a parent that another process has opened, it can only add children.
        """
        self._client, self._journal = client, journal
        self.children: Children = {}
        self.id = open_parent
        self.changed = bool(open_parent)  # Whether the parent's table and plots are out of date.
        self._edited = False  # Whether a user has written its description.
        self.own = next(client.find(records.ATTEMPT, journal.id), None)
        self.earlier = None if self.own else self._earlier()

    def attach(self, expected: Expected) -> None:
        """`expected` must be whole where there is an earlier parent."""
        parent = self.own or self.earlier
        partials = self._list(parent) if parent else []
        if not (parent and (self.own or self._agrees(expected))):
            opening = self._journal.opening
            tags = opening.tags | {records.ATTEMPT: self._journal.id}
            self.id = self._client.add(dataclasses.replace(opening, tags=tags))
            self.children, self.changed = {}, True
            return
        self.id, tags = parent.info.run_id, parent.data.tags
        described = tags.get(records.DESCRIPTION)
        self._edited = bool(described) and digest(described) != tags.get(records.DESCRIBED)
        if self.own:  # Its creation may have been cut short.
            self._client.amend(self.id, dataclasses.replace(self._journal.opening, tags={}))
            self.changed = True
        elif parent.info.status == "KILLED" or partials:
            self.reopen()
        for partial in partials:
            self._client.delete(partial.id, partial.status == "RUNNING")

    def deliver(self, record: RunRecord) -> str:
        """The id of the point's run."""
        point, mark, verdict = _about(record)
        old = self.children.get(point)
        if old and verdict and (old.mark, old.verdict) == (mark, verdict):
            return old.id
        self.reopen()
        if old:
            del self.children[point]
            self._client.delete(old.id, running=False)
        tags = record.tags | {records.PARENT: self.id}
        return self._client.add(dataclasses.replace(record, tags=tags))

    def drop_partial(self, record: RunRecord) -> None:
        for run in list(self._client.find(records.PARENT, self.id)):
            if run.info.status == "RUNNING" and run.data.tags.get(POINT) == record.tags[POINT]:
                self._client.delete(run.info.run_id, running=True)

    def close(self, closing: RunRecord | None) -> None:
        """Without a record, the sweep was cut short."""
        if self.changed:
            record = closing or RunRecord("", "KILLED")
            tags = dict(record.tags)
            if (text := tags.pop(records.DESCRIPTION, None)) and not self._edited:
                tags |= {records.DESCRIPTION: text, records.DESCRIBED: digest(text)}
            self._client.amend(self.id, dataclasses.replace(record, tags=tags))
        elif closing:
            self._client.tag(self.id, records.REPEATED, str(int(time.time() * 1e3)))

    def reopen(self) -> None:
        if not self.changed:
            tags = {records.ATTEMPT: self._journal.id}
            self._client.amend(self.id, RunRecord("", "RUNNING", tags=tags))
            self.changed = True

    def _earlier(self) -> Run | None:
        """One that is still running is another workdir's, since our dead ones have been closed."""
        tags = self._journal.opening.tags
        runs = self._client.find(records.SWEEP, tags[records.SWEEP])
        newest = next((run for run in runs if run.info.status != "RUNNING"), None)
        earlier = newest and newest.data.tags.get(records.REFRESH)
        return newest if tags.get(records.REFRESH) in (None, earlier) else None

    def _list(self, parent: Run) -> list[Child]:
        """Returns those that are half written, or that a newer one has replaced."""
        partials = []
        for run in self._client.find(records.PARENT, parent.info.run_id):
            tags = run.data.tags
            if records.POINT in tags:
                marks = tags.get(records.KEY), tags.get(records.VERDICT)
                child, point = Child(run.info.run_id, run.info.status, *marks), tags[records.POINT]
                if child.status not in ("FINISHED", "FAILED") or int(point) in self.children:
                    partials.append(child)
                else:
                    self.children[int(point)] = child
        return partials

    def _agrees(self, expected: Expected) -> bool:
        """If the cache was cleared, or refreshed by another sweep, the parent's figures are no
        longer this sweep's. They stay as they are, and the new ones get a new parent."""
        for point in self.children.keys() & expected.keys():
            child, (mark, verdict) = self.children[point], expected[point]
            measured = child.status == "FINISHED" and child.verdict
            if child.mark != mark or (measured and child.verdict != verdict):
                return False
        return True


def finish_leftover(client: Client, journal: Journal, deliver: Callable[..., object]) -> None:
    """Does for an earlier command what it couldn't. `deliver` takes the run and a record."""
    run, points = SweepRun(client, journal), journal.points()
    closing = journal.record(None)
    if points or (run.own and run.own.info.status == "RUNNING"):
        about = (_about(record) for point in points if (record := journal.record(point)))
        run.attach({point: (mark, verdict) for point, mark, verdict in about})
        for start in range(0, len(points), _LEFTOVER_BATCH):
            batch = points[start : start + _LEFTOVER_BATCH]
            with client.batch():
                for record in filter(None, map(journal.record, batch)):
                    deliver(run, record)
            for point in batch:
                journal.drop(point)
        run.close(closing)
    journal.end()


def _about(record: RunRecord) -> tuple[int, str, str | None]:
    tags = record.tags
    return int(tags[records.POINT]), tags[records.KEY], tags.get(records.VERDICT)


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

    def attach(self, expected: Expected) -> tuple[str, Children]:
        self._run.attach(expected)
        return self._run.id, self._run.children

    def reopen(self) -> None:
        self._run.reopen()

    def join(self, workdir: Path, journal: Journal, parent: str) -> None:
        """In place of `open`, `look` and `attach`, for a further process."""
        self.open(workdir, journal.experiment)
        self._journal, self._run = journal, SweepRun(self._client, journal, parent)

    def deliver(self, waiting: list[int | RunRecord]) -> tuple[int, dict[int, str]]:
        """How many it has dealt with, and their runs. A number is a point in the journal."""
        run_ids, count, end = {}, 0, time.monotonic() + _BATCH_S
        with self._client.batch():
            while count < len(waiting) and (not count or time.monotonic() < end):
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
        """Without a record, the journal has it."""
        self._run.close(closing or self._journal.record(None))

    def close_as_killed(self) -> None:
        self._run.close(None)

    def _deliver(self, run: SweepRun, record: RunRecord) -> str | None:
        try:
            return run.deliver(record)
        except Exception as error:
            if not is_refusal(error):
                raise
            self.warnings.append(f"MLflow refuses the run of {record.name} ({shown_cause(error)})")
            run.drop_partial(record)
            return None

    def _drop_earlier_connection(self, _: object, connection: Any, proxy: object) -> None:
        """MLflow keeps its connections, whose file may have been deleted since the last sweep."""
        if connection.info.setdefault("opening", self._openings) != self._openings:
            raise exc.DisconnectionError


DELIVERY = Delivery()
