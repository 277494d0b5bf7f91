"""Opens MLflow quietly, and wraps the few calls that we make."""

import dataclasses
import logging
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from orchestrator.tracking import location

os.environ.update(location.QUIET | dict(os.environ))  # MLflow reads some of them on import.

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from orchestrator.tracking import relocation, schema, transactions
from orchestrator.tracking.records import RunRecord, RunStatus, paged
from orchestrator.util.files import locked_folder, write_files

_PAGE = 250
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # Or its UI opens on traces.


def is_refusal(error: Exception) -> bool:
    """MLflow works, and will never take this."""
    return isinstance(error, MlflowException) and error.error_code == "INVALID_PARAMETER_VALUE"


class Client:
    """One experiment of the workdir's MLflow."""

    def __init__(self, workdir: Path, experiment: str) -> None:
        for name in ("alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        self._uri = location.tracking_uri(workdir)
        self._is_server = location.is_server(self._uri)
        with locked_folder(workdir, wait=True):  # Two that create a database or experiment race.
            self.migrated = schema.prepare_for_writing(self._uri, workdir)
            relocation.prepare_for_writing(self._uri, workdir, experiment)
            self._mlflow = MlflowClient(self._uri)
            if not (found := self._mlflow.get_experiment_by_name(experiment)):
                # A server chooses where its artifacts go.
                artifacts = None if self._is_server else (workdir / location.ARTIFACTS).as_uri()
                created = self._mlflow.create_experiment(experiment, artifacts, _KIND)
                found = self._mlflow.get_experiment(created)
        if found.lifecycle_stage != "active":
            raise ValueError(f"experiment {experiment} is deleted: set mlflow_experiment")
        self._experiment = found.experiment_id

    @property
    def how_to_view(self) -> str:
        if self._is_server:
            return location.address_of(self._uri)
        beside = Path(sys.executable).with_name("mlflow")
        python = [] if shutil.which("mlflow") == str(beside) else [sys.executable, "-m"]
        command = [*python, "mlflow", "ui", "--backend-store-uri", location.shown(self._uri)]
        return shlex.join(command)

    def batch(self) -> AbstractContextManager[None]:
        """On SQLite, the calls in this block reach the disk together or not at all."""
        return transactions.joined(self._uri) if schema.file_of(self._uri) else nullcontext()

    def find(self, tag: str, value: str) -> Iterator[Run]:
        """Runs with this tag, newest first. Only keys and ids get into a filter."""
        if not re.fullmatch("[0-9a-f]+", value):
            raise ValueError(f"{tag} is {value!r}, which is no key")
        query = f"tags.`{tag}` = '{value}'"
        return paged(self._mlflow.search_runs, [self._experiment], query, size=_PAGE)

    def add(self, record: RunRecord) -> str:
        """A new run. It has its tags from the start, and gets its status last."""
        info = self._mlflow.create_run(self._experiment, None, record.tags, record.name).info
        # For a folder on this machine, the client would first read the whole run back.
        if folder := location.folder_of(info.artifact_uri):
            write_files(folder, record.files)
        rest = dataclasses.replace(record, tags={}, files={} if folder else record.files)
        self.amend(info.run_id, rest)
        return str(info.run_id)

    def amend(self, run_id: str, record: RunRecord) -> None:
        now, steps = int(time.time() * 1e3), record.metrics
        self._mlflow.log_batch(
            run_id,
            metrics=[Metric(key, value, now, step) for key in steps for step, value in steps[key]],
            params=[Param(key, value) for key, value in record.params.items()],
            tags=[RunTag(key, value) for key, value in record.tags.items()],
            synchronous=True,  # Or MLFLOW_ENABLE_ASYNC_LOGGING decides, and errors go unseen.
        )
        if record.files:
            with tempfile.TemporaryDirectory() as folder:
                write_files(Path(folder), record.files)
                self._mlflow.log_artifacts(run_id, folder)
        self.set_status(run_id, record.status)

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
