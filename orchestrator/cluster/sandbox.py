"""A child process in which work may crash or hang without harm.

Ray would report a crashed worker without its signal or its output, and has no time limit for a
task. So each Ray worker only supervises one of these, which stays alive from call to call to
keep its imports. It is also the only way to set thread counts before BLAS and TVM load.
"""

import contextlib
import ctypes
import faulthandler
import functools
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing.connection import Connection

from orchestrator.errors import Failure, Status, failure_of

# Embedded Ray runs with a HOME of its own (see local.py), and keeps the real one here.
REAL_HOME = "KERNELSWEEP_HOME"

_LOG_BYTES = 20_000
_PR_SET_PDEATHSIG = 1
# Signals that a process brings on itself. Any other came from outside.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}


@dataclass(frozen=True)
class Job:
    stage: str
    work: bytes  # A pickled function, which only the child unpickles.
    timeout: float
    environment: dict[str, str]

    @property
    def error_status(self) -> Status:
        return Status.RUNTIME_ERROR if self.stage == "measure" else Status.COMPILE_ERROR


class Sandbox:
    def __init__(self) -> None:
        self._child: _Child | None = None

    def run(self, job: Job) -> bytes:
        """The work's value, or a `Failure`, pickled."""
        child = self._child
        if child and (child.environment != job.environment or child.process.poll() is not None):
            self.close()
        self._child = child = self._child or _Child(job.environment)
        child.log.truncate(0)
        try:
            child.connection.send(job)
            if child.connection.poll(job.timeout):
                reply: bytes | Failure = child.connection.recv()
            else:
                message = f"{job.stage} took over {job.timeout:g} s (timeout.{job.stage})"
                reply = Failure(Status.TIMEOUT, message, transient=True)
        except (EOFError, OSError):
            reply = _death(job, child.process.wait())
        if isinstance(reply, bytes):
            return reply
        log = (child.output() + reply.log)[-_LOG_BYTES:]
        self.close()
        return pickle.dumps(Failure(reply.status, reply.message, log, reply.transient))

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None


@functools.cache
def shared_sandbox() -> Sandbox:
    """The one sandbox of a process that runs tasks."""
    return Sandbox()


class _Child:
    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed in kill)
        ours, theirs = socket.socketpair()
        base = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONUNBUFFERED": "1",
            # Where torch is installed, importing TVM would compile an extension for it.
            "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
        }
        if REAL_HOME in os.environ:
            base["HOME"] = os.environ[REAL_HOME]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-Pc", f"import {__name__} as s; s.serve({theirs.fileno()})"],
                env=os.environ | base | environment,
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.connection = Connection(ours.detach())

    def output(self) -> str:
        self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return self.log.read().decode(errors="replace")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # With any compiler that it started.
        self.process.wait()
        self.connection.close()
        self.log.close()


def _death(job: Job, code: int) -> Failure:
    if code == -signal.SIGKILL:
        message = f"{job.stage} was killed by SIGKILL, most likely for lack of memory"
        return Failure(Status.OUT_OF_MEMORY, message, transient=True)
    how = f"died: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
    return Failure(job.error_status, f"{job.stage} {how}", transient=-code not in _FAULTS)


def serve(descriptor: int) -> None:
    """The child's side."""
    # A hung kernel would never notice that the connection has closed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError):
        while True:
            job: Job = connection.recv()
            try:
                reply: bytes | Failure = pickle.dumps(pickle.loads(job.work)())
            except Exception as error:
                reply = failure_of(error, job.error_status)
            connection.send(reply)
