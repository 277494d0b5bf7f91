"""Starts a Ray node on this machine that asks nothing outside, and ends with the driver.

The node runs under a process of its own, which ends it as soon as its standard input closes.
So Ray's environment never touches the driver's, and even a killed driver leaves nothing behind.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from orchestrator.cluster.sandbox import REAL_HOME
from orchestrator.errors import UsageError

# Ray reads these when it is imported, in the driver too.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the current folder.
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A stray call must not start a Ray of its own.
    "RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1",
    # Ray would end the driver after a minute without the head. cluster.wait decides instead.
    "RAY_gcs_rpc_server_reconnect_timeout_s": "1000000",
}
# Despite its name, this is what keeps Ray off the machine's outside address.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

# Ray's sockets lie deep below its folder, and a socket's path has at most 107 bytes.
_LONGEST_TEMP_PATH = 28
_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_END_S = 3
_OBJECT_STORE_BYTES = 2**30  # Of a node that only lets the driver join.
DRIVERS_NODE = "kernelsweep-driver"


def private_environment(folder: Path) -> dict[str, str]:
    """The environment for any process that starts a Ray node."""
    # Ray asks the cloud providers' metadata addresses at every start, even with usage stats and
    # the dashboard off, unless it finds this file in HOME.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    homes = {
        "HOME": str(folder),
        REAL_HOME: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    if (token := Path.home() / ".ray/auth_token").exists():
        environment.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    return environment | QUIET | homes


class LocalNode:
    def __init__(self, cpus: int, gpus: list[str], head: str | None = None) -> None:
        """A cluster of its own on loopback, or a node of `head`'s cluster.

        Returns at once, so that the caller can do its own imports while Ray starts.
        """
        if not head:  # Other users of the machine can reach loopback too.
            os.environ["RAY_AUTH_MODE"] = "token"
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
            os.environ.update(QUIET | LOOPBACK)
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
        self.folder = Path(tempfile.mkdtemp(prefix="ks-", dir=None if short else "/tmp"))
        environment = private_environment(self.folder) | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        arguments = [str(self.folder), str(cpus), str(len(gpus)), head or ""]
        with (self.folder / "node.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", __name__, *arguments],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # Ctrl-C reaches the driver alone, which stops in order.
            )

    def address(self) -> str:
        """The head's. Waits until the node is up."""
        assert self._process.stdout
        if address := self._process.stdout.readline().strip():
            return str(address)
        lines = []
        with contextlib.suppress(OSError):
            lines = (self.folder / "node.log").read_text(errors="replace").strip().splitlines()
        raise UsageError(f"Ray did not start: {lines[-1] if lines else 'it gave no reason'}")

    def stop(self) -> None:
        self._process.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)


def _serve(folder: str, cpus: int, gpus: int, head: str) -> None:
    answer = os.dup(1)
    os.dup2(2, 1)  # Nothing else may write to the pipe, or hold it open.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans stay our descendants.
    threading.Thread(target=_end_with_input, args=(folder, bool(head))).start()
    try:
        os.write(answer, f"{_start(folder, cpus, gpus, head)}\n".encode())
    finally:
        os.close(answer)
    threading.Event().wait()  # Linux ends Ray's processes with the thread that started them.


def _start(folder: str, cpus: int, gpus: int, head: str) -> str:
    """As `ray.init` does, less three helpers that take a third of its time and serve us nothing."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.services import get_node_ip_address

    class Lean(Node):
        def start_api_server(self, **_: object) -> None:
            pass

    settings = RayParams(
        num_cpus=cpus,
        num_gpus=gpus,
        temp_dir=folder,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        object_store_memory=_OBJECT_STORE_BYTES if head else None,
        gcs_address=head or None,
        node_name=DRIVERS_NODE if head else None,
        node_ip_address=get_node_ip_address(head) if head else None,
    )
    return str(Lean(settings, head=not head, shutdown_at_exit=False).gcs_address)


def _end_with_input(folder: str, joined: bool) -> None:
    sys.stdin.read()
    me = psutil.Process()
    if joined:  # A raylet that is asked to end tells the head.
        for process in (children := me.children()):
            with contextlib.suppress(psutil.Error):
                process.terminate()
        psutil.wait_procs(children, timeout=1)
    deadline = time.monotonic() + _LONGEST_END_S
    while (family := me.children(recursive=True)) and time.monotonic() < deadline:
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=0.05)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
