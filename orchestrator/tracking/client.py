"""Opens MLflow quietly, and wraps the few calls that we make."""

import contextlib
import dataclasses
import fcntl
import logging
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from orchestrator.tracking import location

os.environ.update(location.QUIET | dict(os.environ))  # MLflow reads some of them on import.

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from orchestrator.files import write_files
from orchestrator.tracking import schema
from orchestrator.tracking.direct import Direct
from orchestrator.tracking.letters import Letter, RunStatus
from orchestrator.tracking.paging import all_runs

_PAGE = 250
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # Or its UI opens on traces.


def is_refusal(error: Exception) -> bool:
    """MLflow works, and will never take this."""
    return isinstance(error, MlflowException) and error.error_code == "INVALID_PARAMETER_VALUE"


class Client:
    def __init__(self, workdir: Path, experiment: str) -> None:
        for name in ("alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        self._uri = location.tracking_uri(workdir)
        self._is_server = location.is_server(self._uri)
        with _locked(workdir):  # Two processes that create one database or experiment race.
            self.migrated = schema.prepare_for_writing(self._uri, workdir)
            self._mlflow = MlflowClient(self._uri)
            if not (found := self._mlflow.get_experiment_by_name(experiment)):
                # A server chooses where its artifacts go.
                artifacts = None if self._is_server else (workdir / location.ARTIFACTS).as_uri()
                created = self._mlflow.create_experiment(experiment, artifacts, _KIND)
                found = self._mlflow.get_experiment(created)
        if found.lifecycle_stage != "active":
            raise ValueError(f"experiment {experiment} is deleted: set mlflow_experiment")
        self._experiment, root = found.experiment_id, found.artifact_location
        self._direct = None
        if (file := schema.file_of(self._uri)) and (folder := location.folder_of(root)):
            direct = Direct(file, self._experiment, root, folder)
            self._direct = direct if direct.knows_the_tables() else None

    @property
    def how_to_view(self) -> str:
        if self._is_server:
            return location.address_of(self._uri)
        beside = Path(sys.executable).with_name("mlflow")
        command = (
            ["mlflow"]
            if shutil.which("mlflow") == str(beside)
            else [sys.executable, "-m", "mlflow"]
        )
        return shlex.join([*command, "ui", "--backend-store-uri", location.shown(self._uri)])

    def find(self, tag: str, value: str) -> Iterator[Run]:
        """Runs with this tag, newest first. Only keys and ids get into a filter."""
        if not re.fullmatch("[0-9a-f]+", value):
            raise ValueError(f"{tag} is {value!r}, which is no key")
        yield from all_runs(self._mlflow, [self._experiment], f"tags.`{tag}` = '{value}'", _PAGE)

    def add(self, letter: Letter) -> str:
        """A new run. It has its tags from the start, and gets its status last.

        A finished one may wait for `flush`.
        """
        if self._direct and letter.status != "RUNNING":
            return self._direct.add(letter)
        run = self._mlflow.create_run(self._experiment, tags=letter.tags, run_name=letter.name)
        self.amend(run.info.run_id, dataclasses.replace(letter, tags={}))
        return str(run.info.run_id)

    def flush(self) -> None:
        if self._direct:
            self._direct.flush()

    def amend(self, run_id: str, letter: Letter) -> None:
        self.flush()
        now, steps = int(time.time() * 1e3), letter.metrics
        self._mlflow.log_batch(
            run_id,
            metrics=[Metric(key, value, now, step) for key in steps for step, value in steps[key]],
            params=[Param(key, value) for key, value in letter.params.items()],
            tags=[RunTag(key, value) for key, value in letter.tags.items()],
            synchronous=True,  # Or MLFLOW_ENABLE_ASYNC_LOGGING decides, and errors go unseen.
        )
        if letter.files:
            with tempfile.TemporaryDirectory() as folder:
                write_files(Path(folder), letter.files)
                self._mlflow.log_artifacts(run_id, folder)
        self.set_status(run_id, letter.status)

    def tag(self, run_id: str, key: str, value: str) -> None:
        self._mlflow.set_tag(run_id, key, value, synchronous=True)

    def set_status(self, run_id: str, status: RunStatus) -> None:
        if status == "RUNNING":
            self._mlflow.update_run(run_id, status)
        else:
            self._mlflow.set_terminated(run_id, status)

    def delete(self, run_id: str, running: bool) -> None:
        """MLflow keeps it among the deleted runs."""
        if running:
            self.set_status(run_id, "KILLED")
        self._mlflow.delete_run(run_id)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems can't lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
