"""Makes the records of points' runs, and keeps them in the outbox. Any process can do that."""

from pathlib import Path
from typing import NamedTuple

from orchestrator.engine.result import Result, Row, Solution
from orchestrator.report.artifacts import Artifacts
from orchestrator.store.store import Store
from orchestrator.tracking import contents
from orchestrator.tracking.contents import Description
from orchestrator.tracking.outbox import Journal
from orchestrator.tracking.records import RunRecord

Waiting = int | RunRecord  # A point in the journal, or a record for which that had no room.


class PointRun(NamedTuple):
    """All that a point's run is made from, beside the cache."""

    description: Description
    solution: Solution
    row: Row

    @staticmethod
    def of(result: Result, row: Row) -> "PointRun":
        return PointRun(contents.described(result.point), result.solution, row)

    def keep(self, journal: Journal, artifacts: Artifacts, warnings: list[str]) -> Waiting:
        record = contents.point_record(self.description, artifacts, self.row)
        point = self.description.number
        return point if kept(journal, point, record, warnings) else record


def keep_all(
    journal: Journal, cache: Path, runs: list[PointRun]
) -> tuple[list[Waiting], list[str]]:
    """With the warnings."""
    warnings: list[str] = []
    store = Store(cache, warnings.append)
    return [run.keep(journal, Artifacts(run.solution, store), warnings) for run in runs], warnings


def kept(journal: Journal, point: int | None, record: RunRecord, warnings: list[str]) -> bool:
    try:
        journal.keep(point, record)
    except OSError as error:
        warnings.append(
            f"cannot keep results for MLflow in {journal.folder.parent}: "
            f"{error.strerror}. The same command logs those that it misses."
        )
        return False
    return True
