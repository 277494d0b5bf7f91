"""MLflow's own UI on loopback."""

import contextlib
import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from orchestrator.tracking import location
from orchestrator.util.environment import copy_of_environment
from orchestrator.util.errors import UsageError

_HOST, USUAL_PORT = "127.0.0.1", 5000
_PATIENCE_S = 120
# Its workers for jobs take a GiB, and its catalog of models comes from the internet.
_SETTINGS = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
# The server would open these databases too, and migrate them.
_OTHER_STORES = re.compile(r"MLFLOW_\w+_(STORE|STORAGE)_URI")


@contextlib.contextmanager
def free_port(wanted: int | None) -> Iterator[int]:
    """The server takes seconds to bind it. Meanwhile the UDP port keeps a second `ui` off it."""
    for port in (USUAL_PORT, 0) if wanted is None else (wanted,):
        with socket.socket(type=socket.SOCK_DGRAM) as claim:
            try:
                with socket.socket() as trial:
                    trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    trial.bind((_HOST, port))
                    claim.bind(trial.getsockname())
            except (OSError, OverflowError) as error:
                cause = getattr(error, "strerror", error)
                continue
            yield claim.getsockname()[1]
            return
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
