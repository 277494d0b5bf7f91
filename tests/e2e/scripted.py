"""A back end for simulated devices that does as it is told, and writes down what it did."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from empty_backend import Empty, Kernel

from orchestrator.runtime.build import Build

# A local worker runs in the sweep's folder. While this has a file `hold-N`, timing a size of N or
# more waits.
LOG = Path(os.environ.get("SCRIPTED_LOG", "."))


def note(event, about, start):
    line = {"event": event, **about, "start": start, "end": time.monotonic(), "code": __file__}
    line |= {"gpu": os.environ.get("CUDA_VISIBLE_DEVICES"), "node": os.environ.get("NODE")}
    line |= {"home": os.environ["HOME"], "pid": os.getpid()}
    line |= {"variables": [os.environ.get(name) for name in ("SET", "COPIED", "OMP_NUM_THREADS")]}
    with (LOG / "events").open("a") as file:
        file.write(json.dumps(line) + "\n")


class Scripted(Empty):
    """`fault` strikes the candidates of the plan `faulty`, unless there is a file `mended`."""

    fault: str = "none"
    faulty: str = "tiles"
    compile_ms: float = 0.0
    build_kib: int = 0

    def generate(self, problem, device, planner, params):
        about = {"size": problem.sizes["m"], "plan": planner.name, "fault": self.fault}
        return super().generate(problem, device, planner, about)

    def compile(self, candidate):
        about, start = candidate.params, time.monotonic()
        time.sleep(self.compile_ms / 1e3)
        note("compile", about, start)
        if self._fault(about) == "syntax":
            raise SyntaxError("as told")
        if self._fault(about) == "compiler_hang":
            subprocess.run(["sh", "-c", "echo last words >&2; exec sleep 3600"])
        return Build(files={"about.json": json.dumps(about).ljust(self.build_kib * 1024).encode()})

    def prepare(self, build, problem, device, buffers):
        about = json.loads(build.files["about.json"])
        note("prepare", about, time.monotonic())
        if fault := FAULTS.get(self._fault(about)):
            print("last words", file=sys.stderr)
            fault()
        time_us = 1 + abs(about["size"] - 120) + (about["plan"] == "dense")
        kind = Wrong if self._fault(about) == "wrong" else Logged
        return kind(buffers | {"about": about}, time_us, self.device_ms)

    def _fault(self, about):
        is_due = about["plan"] == self.faulty and not (LOG / "mended").exists()
        return self.fault if is_due else "none"


class Logged(Kernel):
    def occupy(self):
        about, start = self.buffers["about"], time.monotonic()
        if self._is_held():
            note("held", about, start)
        while self._is_held():
            time.sleep(0.05)
        super().occupy()
        note("timed", about, start)

    def _is_held(self):
        holds = LOG.glob("hold-*")
        return any(self.buffers["about"]["size"] >= int(hold.name[5:]) for hold in holds)


class Wrong(Kernel):
    def __call__(self):
        self.buffers["O"][...] = 0


def glutton():
    eaten = []
    while len(eaten) < 64:
        eaten.append(b"x" * 2**25)
        time.sleep(0.02)


def lose_worker_once():
    """Kill the Ray worker that supervises this sandbox."""
    if not (mark := LOG / "lost").exists():
        mark.touch()
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(3600)


FAULTS = {
    "segfault": lambda: ctypes.string_at(0),
    "hang": lambda: time.sleep(3600),
    "glutton": glutton,
    "lose_worker_once": lose_worker_once,
}
