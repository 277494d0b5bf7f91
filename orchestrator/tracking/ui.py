"""`kernelsweep ui`: opens MLflow's UI on a workdir's runs, at the table of one sweep."""

import argparse
import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import webbrowser
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.report import sweeps
from orchestrator.subcommand import parsed
from orchestrator.tracking import location, view
from orchestrator.tracking.reader import Reader, open_reader

_HOST, _USUAL_PORT = "127.0.0.1", 5000
_PATIENCE_S = 120
# Its workers for jobs take a GiB, and its catalog of models comes from the internet.
_SETTINGS = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="kernelsweep ui", description=__doc__)
    add = parser.add_argument
    add("sweep", nargs="?", metavar="SWEEP", help=sweeps.HELP)
    add("--port", type=int, help=f"on loopback; by default {_USUAL_PORT}, or else a free one")
    add("--no-browser", action="store_true", help="only print the address")
    options = parsed(parser, arguments)
    workdir, name = Path(options.workdir), options.sweep
    if name and Path(name).expanduser().exists():
        sweep = sweeps.find_sweep(name, workdir)
        runs = (row["run_id"] for row in sweep.rows if row["run_id"])
        workdir, name = sweep.workdir, sweep.run_id or next(runs, name)
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        uri, server = location.existing_uri(workdir), None
        if location.is_server(uri):
            address = location.shown(uri).replace("***@", "").rstrip("/")
        else:  # It starts while we read.
            port = _free_port(options.port)
            server, address = stack.enter_context(_Server(uri, port)), f"http://{_HOST}:{port}"
        with open_reader(workdir) as reader:
            address += _place(reader, name)
        if server:
            server.wait_for_answer()
        print(f"MLflow:  {address}" + "\nCtrl-C ends it." * bool(server), flush=True)
        if not options.no_browser and (
            os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}
        ):
            webbrowser.open(address)  # Without a screen, a text browser would take the terminal.
        if server:
            server.wait_for_end()


def _place(reader: Reader, name: str | None) -> str:
    if not (name or reader.sweeps()):
        return "/"
    parent = sweeps.parent_named(reader, name or "latest")
    info = parent.info
    child = next(reader.children(parent, page=1), None)
    swept = [key.removeprefix("swept.") for key in parent.data.params if key.startswith("swept.")]
    metrics = child.data.metrics if child else {}
    axes = {key: key in metrics for key in swept} or dict.fromkeys(("op", "mask"), False)
    table = f"/#/experiments/{info.experiment_id}/runs?workflowType=machine_learning"
    if not reader.tag_experiment(
        info.experiment_id, view.TAG, view.view_of(info.run_name, info.run_id, axes)
    ):
        return table
    return f"{table}&viewStateShareKey={view.KEY}"


def _free_port(wanted: int | None) -> int:
    for port in (_USUAL_PORT, 0) if wanted is None else (wanted,):
        with socket.socket() as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                trial.bind((_HOST, port))
                return int(trial.getsockname()[1])
            except (OSError, OverflowError) as error:
                cause = getattr(error, "strerror", error)
    raise UsageError(f"--port {wanted}: {cause}")


class _Server(contextlib.AbstractContextManager["_Server"]):
    def __init__(self, uri: str, port: int) -> None:
        self._port, self._log = port, tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", "mlflow", "server", f"--host={_HOST}", f"--port={port}"]
        self._process = subprocess.Popen(
            [*command, "--workers=1", "--no-serve-artifacts"],
            # The URI may hold a password, which a list of processes would show.
            env={**os.environ, **_SETTINGS, "MLFLOW_BACKEND_STORE_URI": uri},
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
        return UsageError("\n".join([f"MLflow's server {what}:", *map(location.shown, last)]))
