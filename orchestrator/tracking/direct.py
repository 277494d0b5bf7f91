"""Adds a finished run to MLflow's SQLite file in one transaction.

MLflow's client takes some 70 ms for a run of ours, which is more than all the rest of a point
costs. This writes the same rows in a few, and only where the tables are as it knows them.
"""

import sqlite3
import time
import uuid
from pathlib import Path

from orchestrator.tracking.letters import Letter

_COLUMNS = {
    "runs": "run_uuid name source_type source_name entry_point_name user_id status start_time "
    "end_time source_version lifecycle_stage artifact_uri experiment_id deleted_time",
    "params": "key value run_uuid",
    "tags": "key value run_uuid",
    "metrics": "key value timestamp run_uuid step is_nan",
    "latest_metrics": "key value timestamp run_uuid step is_nan",
}
_BUSY_S = 60
_ROWS_AT_ONCE = 150  # An old SQLite takes 999 values.


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for parent in {(folder / name).parent for name in files}:
        parent.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


class Direct:
    def __init__(self, database: Path, experiment: str, location: str, folder: Path) -> None:
        """`location` is the URI of the experiment's artifacts, and `folder` its path."""
        self._experiment, self._location, self._folder = int(experiment), location, folder
        self._connection = sqlite3.connect(database, timeout=_BUSY_S, check_same_thread=False)

    def knows_the_tables(self) -> bool:
        return all(
            {row[1] for row in self._connection.execute(f"PRAGMA table_info({table})")}
            == set(columns.split())
            for table, columns in _COLUMNS.items()
        )

    def add(self, letter: Letter) -> str:
        run, now = uuid.uuid4().hex, int(time.time() * 1e3)
        write_files(self._folder / run / "artifacts", letter.files)
        artifacts = f"{self._location.rstrip('/')}/{run}/artifacts"
        head = run, letter.name, "UNKNOWN", "", "", "unknown", letter.status, now, now
        tags = letter.tags | {"mlflow.runName": letter.name}
        metrics = {
            key: [(key, value, now, run, step, False) for step, value in steps]
            for key, steps in letter.metrics.items()
        }
        rows: dict[str, list[tuple[object, ...]]] = {
            "runs": [(*head, "", "active", artifacts, self._experiment, None)],
            "params": [(key, value, run) for key, value in letter.params.items()],
            "tags": [(key, value, run) for key, value in tags.items()],
            "metrics": [row for steps in metrics.values() for row in steps],
            "latest_metrics": [steps[-1] for steps in metrics.values() if steps],
        }
        with self._connection:
            for table, own in rows.items():
                for first in range(0, len(own), _ROWS_AT_ONCE):
                    self._insert(table, own[first : first + _ROWS_AT_ONCE])
        return run

    def _insert(self, table: str, rows: list[tuple[object, ...]]) -> None:
        """`executemany` would give up the GIL for each row, and wait to get it back."""
        names = ", ".join(f'"{name}"' for name in _COLUMNS[table].split())
        marks = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(rows))
        values = [value for row in rows for value in row]
        self._connection.execute(f"INSERT INTO {table} ({names}) VALUES {marks}", values)
