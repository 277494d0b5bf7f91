"""A child process in which work may crash, hang or eat memory without harm.

Both executors run every job in one. Ray alone would report a crashed worker without its signal or
its output, and has no time limit for a task. The process stays alive from job to job to keep its
imports. It is also the only way to set thread counts before BLAS and TVM load.
"""

import contextlib
import dataclasses
import faulthandler
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from orchestrator.engine.jobs import Job, Reply, error_status, pickled
from orchestrator.util import memory
from orchestrator.util.attachments import Attachment
from orchestrator.util.environment import copy_of_environment
from orchestrator.util.errors import Crash, Failure, Status, failure_of, part_listeners
from orchestrator.util.imports import freeze_objects
from orchestrator.util.instruction_sets import lift_limits

# Ray runs with a HOME of its own (see ray/node.py), and keeps the real one here.
REAL_HOME = "KERNELSWEEP_HOME"

_LOG_BYTES = 20_000
_WATCH_S = 0.1
# Ray kills a worker of its choice once 5% of the memory is left, and its output is lost.
_LOW_MEMORY = 0.08
_LARGE_JOB = 0.2  # Of the memory. A smaller one isn't why the node runs short.
# Signals that a process brings on itself. Any other came from outside.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}
_DYING_NODE_S = 1.0
_NICENESS = 5
_TELL_S = 30
_PRELUDE_S, _PRELUDE_DONE = 300, "prelude done"


class Sandbox:
    """Runs one job at a time, and starts a new process whenever the last one can't be used."""

    def __init__(self) -> None:
        self._child: _Child | None = None

    def run(self, job: Job, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """The work's value, or a `Failure`."""
        for reply in self.follow(job):  # noqa: B007
            meanwhile()
        assert reply
        return reply.value.failure if isinstance(reply.value, Crash) else reply.unpickled()

    def follow(self, job: Job) -> Generator[Reply | None, None, None]:
        """None as it starts and every so often while the job runs, and then the reply."""
        child = self._child
        if child and (child.environment != job.environment or child.process.poll() is not None):
            self.close()
        if self._child:
            job = dataclasses.replace(job, prelude=b"")
        self._child = child = self._child or _Child(job.environment, job.stage != "measure")
        if job.attachment and job.attachment == child.attachment:
            job = dataclasses.replace(job, attachment=None)
        elif job.attachment:
            child.attachment = Attachment(job.attachment.id)
        child.log.truncate(0)
        started, part = time.monotonic(), None
        # After a crash, the next job shouldn't run out of time on the new process's imports.
        limits = dataclasses.replace(job, timeout=max(job.timeout, _PRELUDE_S * bool(job.prelude)))
        reply: Reply | Failure | None = None
        try:
            child.connection.send(job)
            yield None
            while reply is None:
                if not child.connection.poll(_WATCH_S):
                    reply = _overrun(limits, child.process.pid, time.monotonic() - started)
                    yield None
                elif isinstance(message := child.connection.recv(), Reply | Failure):
                    reply = message
                elif message == _PRELUDE_DONE:
                    started, limits = time.monotonic(), job
                else:
                    part = message
        except (EOFError, OSError):
            reply = _death(job, child.process.wait())
        finally:
            log = child.output() if isinstance(reply, Failure) else ""
            if not isinstance(reply, Reply) or reply.taints:
                self.close()
        if isinstance(reply, Failure):
            failure = dataclasses.replace(reply, log=(log + reply.log)[-_LOG_BYTES:])
            reply = Reply(Crash(failure, part), time.monotonic() - started)
        yield reply

    def tell(self, work: Callable[[], object]) -> None:
        """Have the process call this, if there is one."""
        if self._child and self._child.process.poll() is None:
            self.run(Job("measure", pickle.dumps(work), _TELL_S, self._child.environment))

    def send_signal(self, number: int) -> None:
        """From any thread. After SIGKILL, the job that is running fails."""
        if child := self._child:
            child.process.send_signal(number)

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None


class _Child:
    def __init__(self, environment: dict[str, str], yielding: bool) -> None:
        self.environment = environment
        self.attachment: Attachment | None = None  # The one that it holds.
        self.log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed in kill)
        ours, theirs = socket.socketpair()
        base = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONUNBUFFERED": "1",
            # Where torch is installed, importing TVM would compile an extension for it.
            "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
        }
        if REAL_HOME in os.environ:
            base["HOME"] = os.environ[REAL_HOME]
        lift_limits(variables := copy_of_environment() | base | environment)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-Pc", f"import {__name__} as s; s.serve({theirs.fileno()})"],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        # If we are killed, a hung kernel or compiler would never notice. This ends the group.
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP TERM; read _; kill -s KILL 0"],
            env={},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=self.process.pid,
        )
        self.connection = Connection(ours.detach())
        if yielding:  # With all CPUs building, a GPU would wait for its process to be scheduled.
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self.process.pid, os.nice(0) + _NICENESS)

    def output(self) -> str:
        self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return self.log.read().decode(errors="replace")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # With any compiler that it started.
        self.process.wait()
        self._watchdog.communicate()
        self.connection.close()
        self.log.close()


def _overrun(job: Job, pid: int, seconds: float) -> Failure | None:
    if seconds > job.timeout:
        message = f"{job.stage} took over {job.timeout:g} s (timeout.{job.stage})"
        return Failure(Status.TIMEOUT, message, transient=True)
    total = memory.total()
    if job.most_bytes and _bytes_used(pid) > job.most_bytes:
        message = f"{job.stage} took over {job.most_bytes / 2**30:g} GiB (cluster.job_memory)"
    elif memory.available() < _LOW_MEMORY * total and _bytes_used(pid) > _LARGE_JOB * total:
        message = f"{job.stage} was about to exhaust the node's {total / 2**30:.0f} GiB of memory"
    else:
        return None
    return Failure(Status.OUT_OF_MEMORY, message, transient=True)


def _bytes_used(pid: int) -> int:
    """With its descendants. Asking psutil for those would read all of /proc."""
    used, children = 0, []
    with contextlib.suppress(OSError, psutil.Error):
        used = int(psutil.Process(pid).memory_info().rss)
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return used + sum(_bytes_used(int(child)) for child in children)


def _death(job: Job, code: int) -> Failure:
    if code < 0 and -code not in _FAULTS:
        # If the whole node is being killed, we are next, and the job isn't counted as failed.
        time.sleep(_DYING_NODE_S)
    if code == -signal.SIGKILL:
        message = f"{job.stage} was killed by SIGKILL, most likely for lack of memory"
        return Failure(Status.OUT_OF_MEMORY, message, transient=True)
    how = f"died: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
    return Failure(error_status(job.stage), f"{job.stage} {how}", transient=-code not in _FAULTS)


def serve(descriptor: int) -> None:
    """The child's side."""
    with contextlib.suppress(OSError):  # Out of memory, Linux should take this and not Ray.
        Path("/proc/self/oom_score_adj").write_text("1000")
    faulthandler.enable()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    part_listeners.append(connection.send)
    with contextlib.suppress(EOFError):
        while True:
            connection.send(_done(connection.recv(), connection))


def _done(job: Job, connection: Connection) -> Reply | Failure:
    gc.set_threshold(100_000)  # Collecting finds little in imports, and slows them down.
    if job.attachment:
        job.attachment.hold()
    if job.prelude:
        with contextlib.suppress(Exception):  # The work will meet the same fault, and report it.
            pickle.loads(job.prelude)()
        freeze_objects()
        connection.send(_PRELUDE_DONE)
    if job.stage == "measure":  # Its reference cycles may hold large arrays.
        gc.set_threshold(700)
    try:
        if job.directory:
            os.chdir(job.directory)
        work = pickle.loads(job.work, buffers=job.files)
        started = time.monotonic()
        value = work()
        seconds = time.monotonic() - started
        data, files = pickled(value)
        return Reply(data, seconds, getattr(value, "taints", False), files)
    except Exception as error:
        return failure_of(error, error_status(job.stage))
