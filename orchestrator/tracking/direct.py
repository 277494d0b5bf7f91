"""Adds finished runs to MLflow's SQLite file in one transaction.

MLflow's client takes some 70 ms for a run of ours, which is more than all the rest of a point
costs. This writes the same rows in a few, and only where the tables are as it knows them.
"""

import secrets
import sqlite3
import time
from pathlib import Path

from orchestrator.files import write_files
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
_VALUES_AT_ONCE = 999  # The limit of an old SQLite.


class Direct:
    def __init__(self, database: Path, experiment: str, location: str, folder: Path) -> None:
        """`location` is the URI of the experiment's artifacts, and `folder` its path."""
        self._experiment, self._location, self._folder = int(experiment), location, folder
        self._connection = sqlite3.connect(database, timeout=_BUSY_S, check_same_thread=False)
        self._waiting: list[tuple[str, int, Letter]] = []

    def knows_the_tables(self) -> bool:
        return all(
            {row[1] for row in self._connection.execute(f"PRAGMA table_info({table})")}
            == set(columns.split())
            for table, columns in _COLUMNS.items()
        )

    def add(self, letter: Letter) -> str:
        """The run exists after the next `flush`."""
        # Ids that rise with the time put the rows of one flush on the same pages of each index.
        run = f"{time.time_ns():016x}{secrets.token_hex(8)}"
        self._waiting.append((run, int(time.time() * 1e3), letter))
        return run

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        for run, _, letter in waiting:
            write_files(self._folder / run / "artifacts", letter.files)
        runs = [self._rows(*entry) for entry in waiting]
        with self._connection:
            for table in _COLUMNS:
                rows = [row for run in runs for row in run[table]]
                step = _VALUES_AT_ONCE // len(_COLUMNS[table].split())
                for first in range(0, len(rows), step):
                    self._insert(table, rows[first : first + step])

    def _rows(self, run: str, now: int, letter: Letter) -> dict[str, list[tuple[object, ...]]]:
        artifacts = f"{self._location.rstrip('/')}/{run}/artifacts"
        head = run, letter.name, "UNKNOWN", "", "", "unknown", letter.status, now, now
        tags = letter.tags | {"mlflow.runName": letter.name}
        metrics = [
            [(key, value, now, run, step, False) for step, value in steps]
            for key, steps in letter.metrics.items()
        ]
        return {
            "runs": [(*head, "", "active", artifacts, self._experiment, None)],
            "params": [(key, value, run) for key, value in letter.params.items()],
            "tags": [(key, value, run) for key, value in tags.items()],
            "metrics": [row for steps in metrics for row in steps],
            "latest_metrics": [steps[-1] for steps in metrics if steps],
        }

    def _insert(self, table: str, rows: list[tuple[object, ...]]) -> None:
        """`executemany` would give up the GIL for each row, and wait to get it back."""
        names = ", ".join(f'"{name}"' for name in _COLUMNS[table].split())
        marks = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(rows))
        values = [value for row in rows for value in row]
        self._connection.execute(f"INSERT INTO {table} ({names}) VALUES {marks}", values)
