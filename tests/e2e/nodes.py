"""Real Ray nodes, each started by `kernelsweep node` with folders of its own."""

import contextlib
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid

import psutil
import pytest

from orchestrator.executors.ray.node import LOOPBACK, QUIET
from tests.e2e.project import HERE, ROOT, SIMULATED
from tests.support import wait_for


def free_port():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        return ours.getsockname()[1]


def family_of(process):
    with contextlib.suppress(psutil.Error):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def words_of(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


def signal_all(processes, how=signal.SIGKILL):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(how)


class Nodes:
    def __init__(self, folder, host="127.0.0.1"):
        self.folder, self.processes, self.port = folder, {}, free_port()
        self.address = f"{host}:{self.port}"
        self.env = {"RAY_AUTH_TOKEN": secrets.token_hex(16), "RAY_ADDRESS": self.address}
        if host != "127.0.0.1":
            self.env["GUARD_OWN_NETWORK"] = f"{Network.PREFIX} ::ffff:{Network.PREFIX}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)
        log = self.folder / "nodes.guard"
        assert not log.exists() or "outside" not in log.read_text()

    def start(self, name, cpus=1, gpus="", enter=()):
        """The first is the head."""
        (own := self.folder / name).mkdir()
        role = [self.address, f"--cpus={cpus}", *["--head"] * (not self.processes)]
        env = {
            "KERNELSWEEP_LOCKS": "locks",  # It isn't there yet.
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            "SCRIPTED_LOG": str(self.folder),
            "SIMULATED_GPUS": ",".join(gpus),
            "NODE": name,
        }
        with (own / "log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [*enter, sys.executable, ROOT / "run.py", "node", *role],
                cwd=own,
                env=self._environment(SIMULATED) | env,
                stdout=log,
                stderr=log,
            )

    def await_(self, name):
        log, process = self.folder / name / "log", self.processes[name]
        wait_for(lambda: self.address in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()

    @contextlib.contextmanager
    def neighbour(self):
        """Another job on the cluster. Gives a call that waits until it holds so many of a kind."""
        command = [sys.executable, HERE / "neighbour.py", self.address]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = self._environment(ROOT)
        with subprocess.Popen(command, env=env, **pipes) as process:

            def hold(kind, count):
                print(kind, count, file=process.stdin, flush=True)
                assert process.stdout.readline() == "True\n", f"no {count} of {kind} came free"

            yield hold

    @contextlib.contextmanager
    def autoscaled(self, version):
        """A head without a GPU, and up to two nodes with one. Gives a call that counts them all."""
        env = self._environment(SIMULATED) | QUIET | LOOPBACK | {"RAY_AUTH_MODE": "token"}
        env |= {"SIMULATED_GPUS": "A", "SCRIPTED_LOG": str(self.folder)}
        env |= {"RAY_enable_autoscaler_v2": str(version - 1), "KERNELSWEEP_LOCKS": str(self.folder)}
        del env["RAY_ADDRESS"]
        command = [sys.executable, HERE / "autoscaled.py", self.address]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            tempfile.TemporaryDirectory(prefix="ks-", dir="/tmp") as home,
            subprocess.Popen(command, env=env | {"HOME": home}, **pipes) as head,
        ):

            def count():
                print(file=head.stdin, flush=True)
                return int(head.stdout.readline())

            self.processes["head"] = head
            try:
                assert head.stdout.readline().strip() == self.address
                yield count
            finally:
                self.kill("head")

    def _environment(self, *paths):
        """With the token, and under the guard."""
        path = os.pathsep.join(map(str, (HERE / "guard", *paths)))
        guard = {"PYTHONPATH": path, "GUARD_LOG": str(self.folder / "nodes.guard")}
        return os.environ | self.env | guard

    def kill(self, name):
        """As a power cut would."""
        process = self.processes.pop(name)
        family = family_of(process)
        homes = {word for p in family for word in words_of(p) if re.fullmatch(r"/.*/ks-\w+", word)}
        signal_all(family, signal.SIGSTOP)
        signal_all(family)
        process.wait()
        for home in homes:
            shutil.rmtree(home, ignore_errors=True)


class Network:
    """Hosts in namespaces of our own, which reach each other and nothing else."""

    PREFIX = "10.77.0."

    def __init__(self, hosts):
        self._name, self._hosts, self._made = f"ks{uuid.uuid4().hex[:8]}", hosts, []

    def __enter__(self):
        try:
            self._add("switch")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces take root and iproute2")
        self._ip("switch", "link add hub up type bridge")
        for host in self._hosts:
            self._add(host)
            link = f"link add {host} up master hub type veth peer eth0 netns {self._name}-{host}"
            self._ip("switch", link)
            for words in (f"addr add {self.address(host)}/24 dev eth0", "link set eth0 up"):
                self._ip(host, words)
        return self

    def __exit__(self, *_):
        for name in self._made:
            subprocess.run(["ip", "netns", "delete", name], check=True)

    def address(self, host):
        return f"{self.PREFIX}{self._hosts.index(host) + 1}"

    def enter(self, host):
        """With a process table of its own, so that Ray finds no other host's node."""
        own = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
        return ["ip", "netns", "exec", f"{self._name}-{host}", *own]

    def cut(self, host):
        """Packets vanish, and no socket is told."""
        self._ip("switch", f"link set {host} nomaster")

    def _add(self, host):
        subprocess.run(["ip", "netns", "add", f"{self._name}-{host}"], check=True)
        self._made.append(f"{self._name}-{host}")
        self._ip(host, "link set lo up")

    def _ip(self, host, words):
        subprocess.run(["ip", "-n", f"{self._name}-{host}", *words.split()], check=True)
