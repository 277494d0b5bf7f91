"""Where a workdir's runs are. Importing this comes before importing MLflow."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote, urlparse

from orchestrator.util.errors import UsageError, cause_of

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
# A password may have any sign unescaped, so these reach as far as one could.
_LOGIN = re.compile(r"://(?!/)(.+)@", re.S)
_SECRET_QUERY = re.compile(r"\?(.*(password|passwd|pwd|secret|token)(=|%3D).*)", re.I | re.S)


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


def folder_of(artifacts: str) -> Path | None:
    """For a URI of artifacts that lie on this machine."""
    if artifacts.startswith("file:"):
        return Path(unquote(urlparse(artifacts).path))
    return Path(artifacts) if artifacts.startswith("/") else None


def is_server(uri: str) -> bool:
    return uri.startswith(("http:", "https:", "databricks"))


def address_of(server: str) -> str:
    """For a browser, which asks for the login itself."""
    return re.sub("://[^/?#]*@", "://", server, count=1).partition("?")[0].rstrip("/")


def shown(uri: str) -> str:
    """Without the login, and without a query that has a password."""
    start, end = _login(uri)
    uri = f"{uri[:start]}***{uri[end:]}" if end else uri
    return _SECRET_QUERY.sub("?***", uri)


def _login(uri: str) -> tuple[int, int]:
    """Its span. An @ after the start of such a query may lie in either, so then it is all."""
    login, query = _LOGIN.search(uri), _SECRET_QUERY.search(uri)
    if login and query and query.start() < login.end():
        return min(login.start(1), query.start(1)), len(uri)
    return login.span(1) if login else (0, 0)


def censored(text: str) -> str:
    """A library's message, which may quote the tracking URI.

    One that has split the URI inside a password quotes the pieces, as a host or a port.
    """
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    text = shown(uri).join(map(_shown_uris, text.split(uri))) if uri else _shown_uris(text)
    login = uri[slice(*_login(uri))]
    pieces = re.findall(r"\w+", f"{login} {quote(login, errors='replace')} {unquote(login)}")
    if pieces and re.search(r"[@/?#\[\]\\\s]", login):
        piece = rf"\b({'|'.join(set(pieces))})\b"
        return re.sub(rf"{piece}(\W+{piece})*", "***", text, flags=re.I)
    return text


def _shown_uris(text: str) -> str:
    return re.sub(r"\S+", lambda word: shown(word[0]), text)


def shown_cause(error: Exception) -> str:
    """Cutting first could leave a part of a password."""
    return censored(cause_of(error))[:300]
