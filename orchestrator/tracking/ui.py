"""MLflow's own UI on loopback, and a saved view of its table that shows one sweep."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from orchestrator.tracking import location, records
from orchestrator.util.environment import copy_of_environment
from orchestrator.util.errors import UsageError

_HOST, USUAL_PORT = "127.0.0.1", 5000
_PATIENCE_S = 120
# Its workers for jobs take a GiB, and its catalog of models comes from the internet.
_SETTINGS = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
# The server would open these databases too, and migrate them.
_OTHER_STORES = re.compile(r"MLFLOW_\w+_(STORE|STORAGE)_URI")


def free_port(wanted: int | None) -> int:
    for port in (USUAL_PORT, 0) if wanted is None else (wanted,):
        with socket.socket() as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                trial.bind((_HOST, port))
                return int(trial.getsockname()[1])
            except (OSError, OverflowError) as error:
                cause = getattr(error, "strerror", error)
    raise UsageError(f"--port {wanted}: {cause}")


class Server(contextlib.AbstractContextManager["Server"]):
    """`mlflow server` in a child process."""

    def __init__(self, uri: str, port: int) -> None:
        self.address = f"http://{_HOST}:{port}"
        self._port, self._log = port, tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", "mlflow", "server", f"--host={_HOST}", f"--port={port}"]
        variables = copy_of_environment()
        inherited = {k: v for k, v in variables.items() if not _OTHER_STORES.fullmatch(k)}
        stores = dict.fromkeys(("MLFLOW_BACKEND_STORE_URI", "MLFLOW_TRACKING_URI"), uri)
        self._process = subprocess.Popen(
            [*command, "--workers=1", "--no-serve-artifacts"],
            # The URI may hold a password, which a list of processes would show.
            env=inherited | _SETTINGS | stores,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )

    def __exit__(self, *_: object) -> None:
        for how, patience in ((signal.SIGTERM, 5), (signal.SIGKILL, None)):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self._process.pid, how)
                self._process.wait(patience)
        self._log.close()

    def wait_for_answer(self) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while self._process.poll() is None and time.monotonic() < deadline:
            link = http.client.HTTPConnection(_HOST, self._port, timeout=5)
            with contextlib.closing(link), contextlib.suppress(OSError, http.client.HTTPException):
                link.request("GET", "/health")
                if link.getresponse().status == 200:
                    return
            time.sleep(0.1)
        raise self._failure("did not start")

    def wait_for_end(self) -> None:
        self._process.wait()
        raise self._failure("has ended")

    def _failure(self, what: str) -> UsageError:
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().splitlines()[-5:]
        return UsageError("\n".join([f"MLflow's server {what}:", *map(location.censored, last)]))


# MLflow allows a user 40 views, so ours takes the same place each time.
KEY = "kernelsweep"
TAG = f"mlflow.sharedViewState.{KEY}"
_FIGURES = "speedup", "time_us", "baseline_time_us", "sparsity", "tflops"
_NAME = "attributes.`Run Name`"
_MOST_AXES = 6


def view_of(name: str, parent: str, axes: Mapping[str, bool]) -> str:
    """`axes` says which are numbers. Those are metrics too, which unlike params sort as such."""
    axes = dict(list(axes.items())[:_MOST_AXES])
    swept = [f"{'metrics' if is_number else 'params'}.`{key}`" for key, is_number in axes.items()]
    columns = [*swept, *(f"metrics.`{key}`" for key in _FIGURES), "tags.`status`", "tags.`noisy`"]
    numbers = [key for key, is_number in axes.items() if is_number]
    x = "sparsity" if not numbers or any("mask" in key for key in axes) else numbers[0]
    across, up = ({"type": "METRIC", "key": key} for key in (x, "speedup"))
    charts: list[dict[str, Any]] = [
        {"type": "SCATTER", "xaxis": across, "yaxis": up},
        {"type": "BAR", "metricKey": "speedup"},
        {"type": "BAR", "metricKey": "time_us"},
    ]
    if len(axes) > 1:
        texts = [key for key in axes if key not in numbers]
        lines = {"selectedParams": texts, "selectedMetrics": [*numbers, "speedup"]}
        charts.insert(1, {"type": "PARALLEL", **lines})
    placed = {
        "metricSectionId": KEY,
        "runsCountToCompare": 100,
        "isGenerated": False,
        "deleted": False,
    }
    state = {
        "searchFilter": f"tags.`{records.PARENT}` = '{parent}'",
        "orderByKey": "metrics.`speedup`",
        "orderByAsc": False,
        "selectedColumns": list(dict.fromkeys(columns)),
        "columnOrder": [_NAME, "runDateAndNestInfo", *dict.fromkeys(columns)],
        "columnWidths": {_NAME: 320},
        "runsHiddenMode": "SHOW_ALL",
        "compareRunCharts": [{"uuid": f"{KEY}{at}", **placed, **c} for at, c in enumerate(charts)],
        "compareRunSections": [
            {"uuid": KEY, "name": "This sweep", "display": True, "isReordered": True, "columns": 2}
        ],
        "isAccordionReordered": True,
    }
    now = int(time.time() * 1e3)
    return json.dumps({"name": name[:80], "createdAt": now, "state": json.dumps(state)})
