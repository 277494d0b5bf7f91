"""Reads runs back."""

import contextlib
import functools
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.tracking import location, records
from orchestrator.tracking.process import MLFLOW
from orchestrator.util.errors import UsageError
from orchestrator.util.files import read_folder

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as Run

_PAGE = 1000
_EXPERIMENTS_A_SEARCH = 100  # Each id is a parameter of the SQL statement.
_LIBRARIES = "mlflow", "sqlalchemy", "requests"


@contextlib.contextmanager
def open_reader(workdir: Path, for_ui: bool = False) -> Iterator["Reader"]:
    """A caller's own use of MLflow keeps its settings. MLflow's errors become bad input."""
    MLFLOW.deliver_postponed()
    workdir = workdir.expanduser().absolute()
    uri = location.existing_uri(workdir)
    added = {name: value for name, value in location.QUIET.items() if name not in os.environ}
    os.environ.update(added)
    reader = None
    try:
        reader = Reader(workdir, uri, for_ui)  # A URI that can't be parsed raises a ValueError.
        yield reader
    except Exception as error:
        if reader and type(error).__module__.partition(".")[0] not in _LIBRARIES:
            raise
        cause = location.shown_cause(error)
        raise UsageError(f"cannot read MLflow at {location.shown(uri)}: {cause}") from error
    finally:
        for name in added:
            os.environ.pop(name, None)


class Reader:
    """A workdir's MLflow. `open_reader` makes one."""

    def __init__(self, workdir: Path, uri: str, for_ui: bool) -> None:
        from mlflow import MlflowClient

        from orchestrator.tracking import relocation, schema

        logging.getLogger("alembic").setLevel(logging.ERROR)
        self.uri = schema.readable(uri)
        self.why_copied = "is from an earlier MLflow" if self.uri != uri else ""
        if for_ui:
            self.uri, cause = relocation.viewable(self.uri, workdir, is_copy=self.uri != uri)
            self.why_copied = self.why_copied or cause
        self.workdir, self._mlflow = workdir, MlflowClient(self.uri)
        self.place = location.shown(uri).removeprefix("sqlite:///")

    def run(self, run_id: str) -> "Run | None":
        from mlflow.exceptions import MlflowException

        try:
            return self._mlflow.get_run(run_id) if re.fullmatch("[0-9a-f]{32}", run_id) else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def point(self, run_id: str) -> "Run | None":
        run = self.run(run_id)
        return run if run and records.POINT in run.data.tags else None

    def sweeps(self) -> list["Run"]:
        """Of all experiments, and the last to be run first."""
        ids = [e.experiment_id for e in records.paged(self._mlflow.search_experiments, size=_PAGE)]
        query, runs = f"tags.`{records.SWEEP}` != ''", list["Run"]()
        for first in range(0, len(ids), _EXPERIMENTS_A_SEARCH):
            some = ids[first : first + _EXPERIMENTS_A_SEARCH]
            runs += records.paged(self._mlflow.search_runs, some, query, size=_PAGE)
        return sorted(runs, key=_last_use, reverse=True)

    def children(self, parent: "Run", page: int = _PAGE, order: str = "") -> Iterator["Run"]:
        """Those that are whole."""
        query = f"tags.`{records.PARENT}` = '{parent.info.run_id}'"
        search = functools.partial(self._mlflow.search_runs, order_by=[order] if order else None)
        for run in records.paged(search, [parent.info.experiment_id], query, size=page):
            if records.POINT in run.data.tags and run.info.status in ("FINISHED", "FAILED"):
                yield run

    @contextlib.contextmanager
    def editing(self) -> Iterator["MlflowClient"]:
        """For the UI's settings. For a user who may only read, the block ends at the refusal."""
        from mlflow.exceptions import MlflowException

        with contextlib.suppress(MlflowException):
            yield self._mlflow

    def history(self, run_id: str, metric: str) -> list[tuple[int, float]]:
        return sorted((m.step, m.value) for m in self._mlflow.get_metric_history(run_id, metric))

    def file(self, run: "Run", path: str) -> bytes | None:
        with self._artifact(run, path) as found:
            return found.read_bytes() if found.is_file() else None

    def files(self, run: "Run", path: str) -> dict[str, bytes]:
        with self._artifact(run, path) as found:
            return read_folder(found)

    @contextlib.contextmanager
    def _artifact(self, run: "Run", path: str) -> Iterator[Path]:
        """A path that may not exist."""
        uri, run_id = run.info.artifact_uri, run.info.run_id
        moved = self.workdir / location.ARTIFACTS / run_id / "artifacts"
        if moved.is_dir():  # MLflow has its old place.
            yield moved / path
        elif local := location.folder_of(uri):
            yield local / path
        else:
            with tempfile.TemporaryDirectory() as folder:
                if any(entry.path == path for entry in self._mlflow.list_artifacts(run_id)):
                    self._mlflow.download_artifacts(run_id, path, folder)
                yield Path(folder, path)


def _last_use(run: "Run") -> int:
    repeated = int(run.data.tags.get(records.REPEATED, 0))
    return int(max(run.info.start_time, run.info.end_time or 0, repeated))
