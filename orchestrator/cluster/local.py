"""Starts Ray on this machine, on loopback only and asking nothing outside.

Ray's head runs under a process of its own, which ends it as soon as its standard input closes.
So Ray's environment never touches the driver's, and even a killed driver leaves nothing behind.
"""

import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path

from orchestrator.cluster.sandbox import REAL_HOME
from orchestrator.errors import UsageError

# Ray reads these when it is imported, in the driver too.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the current folder.
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A stray call must not start a Ray of its own.
}
# Despite its name, this is what keeps Ray off the machine's outside address.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

# Ray's sockets lie deep below its folder, and a socket's path has at most 107 bytes.
_LONGEST_TEMP_PATH = 28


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
    return environment | QUIET | LOOPBACK | homes


class LocalHead:
    def __init__(self, cpus: int, gpus: list[str]) -> None:
        """Returns at once, so that the caller can do its own imports while Ray starts."""
        # Other users of the machine can reach loopback too.
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        os.environ.update(QUIET | LOOPBACK)
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
        self._folder = Path(tempfile.mkdtemp(prefix="ks-", dir=None if short else "/tmp"))
        environment = private_environment(self._folder) | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        with (self._folder / "head.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", __name__, str(self._folder), str(cpus), str(len(gpus))],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # Ctrl-C reaches the driver alone, which stops in order.
            )

    def address(self) -> str:
        """Waits until Ray is up."""
        assert self._process.stdout
        if address := self._process.stdout.readline().strip():
            return str(address)
        lines = (self._folder / "head.log").read_text(errors="replace").strip().splitlines()
        raise UsageError(f"Ray did not start: {lines[-1] if lines else 'it gave no reason'}")

    def stop(self) -> None:
        self._process.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)


def _serve(folder: str, cpus: int, gpus: int) -> None:
    answer = os.dup(1)
    os.dup2(2, 1)  # Nothing else may write to the pipe, or hold it open.
    import ray

    ray.init(
        address="local",
        num_cpus=cpus,
        num_gpus=gpus,
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=folder,
    )
    try:
        os.write(answer, f"{ray.get_runtime_context().gcs_address}\n".encode())
        sys.stdin.read()
    finally:
        ray.shutdown()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
