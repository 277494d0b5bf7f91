"""A real `mlflow server` with its artifact proxy, and a PostgreSQL for it. All on loopback."""

import contextlib
import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading

import pytest

from tests.e2e.nodes import family_of, free_port, signal_all
from tests.e2e.project import empty_database
from tests.support import wait_for


def answers(port):
    with socket.socket() as ours:
        return ours.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def sqlite(folder):
    (folder / "server.db").write_bytes(empty_database())
    yield f"sqlite:///{folder}/server.db"


@contextlib.contextmanager
def postgresql(_):
    path = os.pathsep.join([*glob.glob("/usr/lib/postgresql/*/bin"), *os.get_exec_path()])
    if not (initdb := shutil.which("initdb", path=path)):
        pytest.skip("no PostgreSQL")
    user = {"user": pwd.getpwnam("nobody").pw_uid} if os.geteuid() == 0 else {}  # It refuses root.
    with tempfile.TemporaryDirectory(dir="/tmp") as data:
        os.chown(data, user.get("user", -1), -1)
        options, port = {"cwd": data, "stdout": subprocess.DEVNULL, **user}, free_port()
        subprocess.run([initdb, "-NU", "ks", "-Atrust", "-EUTF8", data], check=True, **options)
        server = [initdb.replace("initdb", "postgres"), "-FD", data, f"-p{port}", "-k", ""]
        with subprocess.Popen([*server, "-h127.0.0.1"], **options) as process:
            try:
                wait_for(lambda: answers(port))
                yield f"postgresql+psycopg2://ks@127.0.0.1:{port}/postgres"
            finally:
                process.send_signal(signal.SIGQUIT)


@contextlib.contextmanager
def mlflow_server(folder, database):
    """Gives its port at once. It answers some seconds later."""
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += [f"--backend-store-uri={database}", f"--artifacts-destination={folder}/proxied"]
    env = os.environ | {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
    }
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen([*command, "--workers=1"], env=env, stdout=log, stderr=log)
    try:
        yield port
    finally:
        signal_all(family_of(process))
        process.wait()


class Link:
    """A way to the server that can be taken down. To a client, the server is then down."""

    def __init__(self, target):
        self.port, self._target, self._sockets = free_port(), target, []

    def up(self):
        wait_for(lambda: answers(self._target))
        self._sockets.append(listener := socket.create_server(("127.0.0.1", self.port)))
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def down(self):
        while self._sockets:
            with contextlib.suppress(OSError), self._sockets.pop(0) as one:
                one.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
