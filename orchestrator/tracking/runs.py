"""A sweep is a parent run and a point is a child run. The same sweep continues its parent."""

import shlex
from typing import TYPE_CHECKING

from orchestrator.backends.base import Build
from orchestrator.errors import Status
from orchestrator.keys import digest
from orchestrator.report.tables import ResultFiles
from orchestrator.report.trials import progress
from orchestrator.result import Result, Row, succeeded
from orchestrator.store.store import Store
from orchestrator.tracking import contents
from orchestrator.tracking.client import Client
from orchestrator.tracking.provenance import provenance

if TYPE_CHECKING:
    from mlflow.entities import Run

    from orchestrator.tracking.recorder import SweepInfo

FORMAT = 1

_PARENT = "mlflow.parentRunId"
_FORMAT = "kernelsweep.format"
_SWEEP = "kernelsweep.sweep"
_POINT = "kernelsweep.point"
_VERDICT = "kernelsweep.verdict"  # Only on a child that is whole and needs no second try.


class SweepRun:
    def __init__(self, sweep: "SweepInfo", store: Store) -> None:
        self._sweep, self._store = sweep, store
        self._client = Client(sweep.workdir, sweep.experiment)
        self._tags = {_FORMAT: str(FORMAT), **provenance()}
        self._children: dict[int, Run] = {}
        self._changed = False  # Whether the parent's table and plots are out of date.
        key = digest([(p.key, contents.identity(p)) for p in sweep.points])
        self._id = (None if sweep.refresh else self._resume(key)) or self._create(key)

    @property
    def how_to_view(self) -> str:
        return self._client.how_to_view

    def log_point(
        self, result: Result, row: Row, build: Build | None, files: dict[str, bytes]
    ) -> str:
        """The id of the point's run."""
        if old := self._children.get(result.point.index):
            if old.data.tags.get(_VERDICT) == result.verdict.id:
                return str(old.info.run_id)
            self._client.delete(old.info.run_id)
        self._reopen()
        place = {_PARENT: self._id, _POINT: str(result.point.index)}
        run_id = self._client.create(result.point.name, self._tags | place)
        self._client.log(
            run_id,
            params=contents.point_params(result, row),
            metrics=contents.point_metrics(result, row, build),
            tags=contents.point_tags(result, row),
            files=contents.point_files(result, build, self._store) | files,
            series=progress(result),
        )
        fine = row["status"] in (Status.OK, Status.UNSUPPORTED)
        self._client.set_status(run_id, "FINISHED" if fine else "FAILED")
        if result.verdict.lasting:
            self._client.log(run_id, tags={_VERDICT: result.verdict.id})
        return run_id

    def close(self, files: ResultFiles, interrupted: bool) -> None:
        if not self._changed:
            return
        if interrupted:
            self._client.set_status(self._id, "KILLED")
            return
        self._client.log(
            self._id,
            metrics=contents.sweep_metrics(files.rows),
            files=contents.sweep_files(self._sweep.points, files),
        )
        self._client.set_status(self._id, "FINISHED" if succeeded(files.rows) else "FAILED")

    def _reopen(self) -> None:
        if not self._changed:
            self._client.set_status(self._id, "RUNNING")
            self._changed = True

    def _resume(self, key: str) -> str | None:
        parent = next(self._client.find(_SWEEP, key), None)
        if parent is None:
            return None
        runs = self._client.find(_PARENT, parent.info.run_id)
        children = {int(run.data.tags[_POINT]): run for run in runs if _POINT in run.data.tags}
        # If the cache was cleared, or refreshed by another sweep, the parent's figures are no
        # longer this sweep's. They stay as they are, and the new ones get a new parent.
        known = {result.point.index: result.verdict.id for result in self._sweep.known}
        for point in self._sweep.points:
            # A point that lost only its build is built again, and keeps its measurement.
            if point.index not in known and (verdict := self._store.verdict(point.key)):
                known[point.index] = verdict.id
        for index, child in children.items():
            if _VERDICT in child.data.tags and child.data.tags[_VERDICT] != known.get(index):
                return None
        self._children = children
        self._changed = parent.info.status not in ("FINISHED", "FAILED")
        return str(parent.info.run_id)

    def _create(self, key: str) -> str:
        points, arguments = self._sweep.points, self._sweep.arguments
        run_id = self._client.create(contents.sweep_name(points), self._tags | {_SWEEP: key})
        self._client.log(
            run_id, params=contents.sweep_params(points), tags={"arguments": shlex.join(arguments)}
        )
        self._changed = True
        return run_id
