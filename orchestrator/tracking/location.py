"""Where a workdir's runs are. Importing this comes before importing MLflow."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from orchestrator.errors import UsageError, cause_of

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

# MLflow would retry a server for minutes, and so might create a run twice.
QUIET = {
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
DATABASE, ARTIFACTS = "mlflow.db", "mlartifacts"


def tracking_uri(workdir: Path) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(workdir / DATABASE)


def existing_uri(workdir: Path) -> str:
    """MLflow would make an empty database."""
    uri = tracking_uri(workdir.expanduser().absolute())
    file = unquote(uri.partition("///")[2].partition("?")[0])
    if uri.startswith("sqlite:") and not os.path.isfile(file):
        raise UsageError(f"there is no {file}: name the workdir of a sweep")
    return uri


def sqlite_uri(file: Path) -> str:
    # SQLAlchemy would read these as parts of the URL.
    return "sqlite:///" + re.sub("[%?]", lambda m: f"%{ord(m[0]):X}", str(file))


def is_server(uri: str) -> bool:
    return uri.startswith(("http:", "https:", "databricks"))


def shown(uri: str) -> str:
    return re.sub(r"://[^/@]+@", "://***@", uri)


def shown_cause(error: Exception) -> str:
    """MLflow's errors quote the URI with its password. Cutting first could leave a part of it."""
    return shown(cause_of(error))[:300]
