"""Opens MLflow quietly, and wraps the few calls that we make."""

import contextlib
import fcntl
import logging
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

# MLflow reads these on import. By default it retries an unreachable server for four minutes.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

_LONGEST_VALUE = 6000  # MLflow's limit. The artifacts have every value whole.


class Client:
    def __init__(self, workdir: Path, experiment: str) -> None:
        for name in ("alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        # SQLAlchemy would read these as parts of the URL.
        database = re.sub("[%?]", lambda m: f"%{ord(m[0]):X}", str(workdir / "mlflow.db"))
        self._uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{database}"
        self._is_server = self._uri.startswith(("http:", "https:", "databricks"))
        with _locked(workdir):  # Two processes that create one database or experiment race.
            self._mlflow = MlflowClient(self._uri)
            found = self._mlflow.get_experiment_by_name(experiment)
            if found and found.lifecycle_stage != "active":
                raise ValueError(f"experiment {experiment} is deleted: set mlflow_experiment")
            # A server chooses where its artifacts go.
            artifacts = None if self._is_server else (workdir / "mlartifacts").as_uri()
            self._experiment = (
                found.experiment_id
                if found
                else self._mlflow.create_experiment(experiment, artifacts)
            )

    @property
    def how_to_view(self) -> str:
        uri = re.sub(r"://[^/@]+@", "://***@", self._uri)
        if self._is_server:
            return uri
        beside = Path(sys.executable).with_name("mlflow")
        command = (
            ["mlflow"]
            if shutil.which("mlflow") == str(beside)
            else [sys.executable, "-m", "mlflow"]
        )
        return shlex.join([*command, "ui", "--backend-store-uri", uri])

    def find(self, tag: str, value: str) -> Iterator[Run]:
        """Runs with this tag, newest first. The value must be a key or an id, not user text."""
        token = None
        while True:
            page = self._mlflow.search_runs(
                [self._experiment], f"tags.`{tag}` = '{value}'", page_token=token
            )
            yield from page
            if not (token := page.token):
                return

    def create(self, name: str, tags: Mapping[str, str]) -> str:
        run = self._mlflow.create_run(self._experiment, tags=dict(tags), run_name=name[:250])
        return str(run.info.run_id)

    def log(
        self,
        run_id: str,
        params: Mapping[str, object] = {},
        metrics: Mapping[str, float] = {},
        tags: Mapping[str, object] = {},
        files: Mapping[str, bytes] = {},
        series: Mapping[str, Sequence[tuple[int, float]]] = {},
    ) -> None:
        now = int(time.time() * 1e3)
        steps = {key: [(0, value)] for key, value in metrics.items()} | dict(series)
        self._mlflow.log_batch(
            run_id,
            metrics=[
                Metric(_name(key), value, now, step) for key in steps for step, value in steps[key]
            ],
            params=[Param(_name(key), _text(value)) for key, value in params.items()],
            tags=[RunTag(_name(key), _text(value)) for key, value in tags.items()],
        )
        if files:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in files.items():
                    path = Path(folder, name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
                self._mlflow.log_artifacts(run_id, folder)

    def set_status(self, run_id: str, status: str) -> None:
        if status == "RUNNING":
            self._mlflow.update_run(run_id, status)
        else:
            self._mlflow.set_terminated(run_id, status)

    def delete(self, run_id: str) -> None:
        """MLflow keeps it among the deleted runs."""
        self._mlflow.delete_run(run_id)


def _name(key: str) -> str:
    return re.sub(r"[^\w .:-]", "_", key)[:250]


def _text(value: object) -> str:
    return str(value)[:_LONGEST_VALUE]


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems can't lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
