"""Starts a Ray node on this machine that asks nothing outside, and ends with its caller.

The node runs under a process of its own, which ends it as soon as its standard input closes.
So Ray's environment never touches the driver's, and even a killed driver leaves nothing behind.
"""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from orchestrator.executors import locks
from orchestrator.executors.sandbox import REAL_HOME
from orchestrator.util.environment import copy_of_environment
from orchestrator.util.errors import UsageError

# Ray would end the driver after a minute without the head. cluster.wait decides instead.
_PATIENCE = "RAY_gcs_rpc_server_reconnect_timeout_s"
# Ray reads these when it is imported, in the driver too.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the current folder.
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A stray call must not start a Ray of its own.
    "RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1",
    _PATIENCE: "1000000",
}
# Despite its name, this is what keeps Ray off the machine's outside address.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

# Ray's sockets lie deep below its folder, and a socket's path has at most 107 bytes.
_LONGEST_TEMP_PATH = 26
_RAY_FOLDER = "r"  # Ray lets all users write to it, so it lies inside a private one.
_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_END_S = 3
_LOOKS, _LOOK_S, _LONGEST_LOOK_S = 250, 0.02, 30
DRIVERS_NODE = "kernelsweep-driver"


@dataclass(frozen=True)
class NodeSpec:
    """What a node offers, and which cluster it belongs to."""

    cpus: int
    gpus: list[str]
    address: str | None = None  # The head's. Without one, it is a cluster of its own on loopback.
    joins: bool = False
    name: str | None = None


def token_file() -> Path:
    return Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray/auth_token")


def _private_environment(folder: Path) -> dict[str, str]:
    # Ray asks the cloud providers' metadata addresses at every start, even with usage stats and
    # the dashboard off, unless it finds this file in HOME.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    environment = copy_of_environment()
    environment.pop("RAY_ADDRESS", None)
    homes = {
        "HOME": str(folder),
        REAL_HOME: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    if folder_of_locks := os.environ.get(locks.FOLDER_VARIABLE):  # Workers start elsewhere.
        environment[locks.FOLDER_VARIABLE] = os.path.abspath(os.path.expanduser(folder_of_locks))
    if token_file().exists():
        environment["RAY_AUTH_TOKEN_PATH"] = str(token_file())
    return environment | QUIET | homes


class LocalNode:
    """The process under which a node runs."""

    def __init__(self, spec: NodeSpec) -> None:
        """Returns at once, so that the caller can do its own imports while Ray starts."""
        if not spec.address:  # Other users of the machine can reach loopback too.
            os.environ["RAY_AUTH_MODE"] = "token"
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
            os.environ.update(QUIET | LOOPBACK)
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
        self._home = Path(tempfile.mkdtemp(prefix="ks-", dir=None if short else "/tmp"))
        self.folder = self._home / _RAY_FOLDER
        environment = _private_environment(self._home)
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(spec.gpus)
        if not spec.address:  # Or Ray would start a worker more than the sweep asks for.
            environment["RAY_prestart_worker_first_driver"] = "0"
        if spec.name != DRIVERS_NODE:  # It should end soon after its head.
            del environment[_PATIENCE]
        with (self._home / "node.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", __name__, str(self._home), json.dumps(asdict(spec))],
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
        raise UsageError(f"Ray did not start: {self._cause()}")

    def wait(self) -> str:
        """Until the node fails. Returns why."""
        assert self._process.stdout
        self._process.stdout.read()
        return self._cause()

    def stop(self) -> None:
        self._process.communicate()
        shutil.rmtree(self._home, ignore_errors=True)

    def _cause(self) -> str:
        lines = []
        with contextlib.suppress(OSError):
            lines = (self._home / "node.log").read_text(errors="replace").strip().splitlines()
        return lines[-1] if lines else "it gave no reason"


def _serve(home: str, spec: NodeSpec) -> None:
    answer = os.dup(1)
    os.dup2(2, 1)  # Nothing else may write to the pipe, or hold it open.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans stay our descendants.
    threading.Thread(target=_end_with_input, args=(home, spec.joins)).start()
    try:
        node = _started(home, spec)
        os.write(answer, f"{node.gcs_address}\n".encode())
        while not (dead := node.dead_processes()):
            time.sleep(1)
            _reap(spared={info.process.pid for (info,) in node.all_processes.values()})
        print(f"Ray's {dead[0][0]} has ended", flush=True)
    except Exception:
        traceback.print_exc()
    os.close(answer)


def _started(home: str, spec: NodeSpec) -> Any:
    """As `ray start` does, less three helpers that take a third of its time and serve us nothing.

    One is the dashboard's process, which reports to Ray's makers even with usage stats off.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.services import get_node_ip_address

    class Lean(Node):
        def start_api_server(self, **_: object) -> None:
            pass

        def start_ray_processes(self) -> None:
            """Ray goes on to wait for the raylet too, but looks only once a second."""
            super().start_ray_processes()  # type: ignore[no-untyped-call]
            if spec.address:
                return
            head = self.get_gcs_client()  # type: ignore[no-untyped-call]
            for _ in range(_LOOKS):
                if head.get_all_node_info(timeout=_LONGEST_LOOK_S):
                    break
                time.sleep(_LOOK_S)

    place: dict[str, Any] = {}
    if spec.address and spec.joins:
        place = {"gcs_address": spec.address, "node_ip_address": get_node_ip_address(spec.address)}
    elif spec.address:
        host, _, port = spec.address.rpartition(":")
        place = {"node_ip_address": host.strip("[]"), "gcs_server_port": int(port)}
    settings = RayParams(
        num_cpus=spec.cpus,
        num_gpus=len(spec.gpus),
        temp_dir=f"{home}/{_RAY_FOLDER}",
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        node_name=spec.name,
        **place,
    )
    return Lean(settings, head=not spec.joins, shutdown_at_exit=False)


def _reap(spared: set[int]) -> None:
    """The orphans that have ended."""
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in spared:
                return
            os.waitpid(ended.si_pid, 0)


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
    _serve(sys.argv[1], NodeSpec(**json.loads(sys.argv[2])))
