"""Runs jobs in child processes of this one, without Ray. They stay warm from sweep to sweep."""

import asyncio
import functools
import os
import pickle
import sys
import threading
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from orchestrator.engine.executor import Executor, Role, Worker, WorkerLostError
from orchestrator.engine.jobs import Job, Reply
from orchestrator.engine.nodes import Node, only_node
from orchestrator.executors.locks import FOLDER_VARIABLE
from orchestrator.executors.sandbox import Sandbox
from orchestrator.executors.supervisor import Supervisor
from orchestrator.measure import harness
from orchestrator.util import devices
from orchestrator.util.environment import copy_of_environment
from orchestrator.util.errors import Failure, UsageError, cause_of
from orchestrator.util.keys import PACKAGE, code_digest
from orchestrator.util.threads import in_thread

# Jobs don't read these variables, or get values of their own. A change of any other ends workers.
_IGNORED = "MLFLOW_", "PYTEST_", "TVM_NUM_THREADS", "TVM_BIND_THREADS", "TVM_FFI_DISABLE_TORCH"
_JOB_S = 120


class _Pool:
    """The warm workers of this process, and what they were started with."""

    def __init__(self) -> None:
        self.supervisors: dict[tuple[Role, int | str], Supervisor] = {}
        self.surroundings: object = None
        self.sources: dict[Path, str] = {}  # Our package and the user's modules, which they import.


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def end_workers() -> None:
    while _pool.supervisors:
        _pool.supervisors.popitem()[1].close()


class LocalExecutor(Executor):
    """This machine as the only node. One sweep at a time may use the workers."""

    def __init__(
        self,
        cpus: int | None,
        wants_gpus: bool,
        environment: Mapping[str, str],
        code: Iterable[Path],
    ) -> None:
        """`code` are the files of the user's modules that the jobs import."""
        self.environment, self._used = dict(environment), list[Supervisor]()
        if folder := os.environ.get(FOLDER_VARIABLE):
            os.environ[FOLDER_VARIABLE] = os.path.abspath(os.path.expanduser(folder))
        variables = {k: v for k, v in copy_of_environment().items() if not k.startswith(_IGNORED)}
        surroundings = variables, list(map(os.path.abspath, sys.path)), os.sched_getaffinity(0)
        sources = {path: code_digest([path]) for path in (PACKAGE, *code)}
        is_edited = any(_pool.sources.get(path, now) != now for path, now in sources.items())
        if is_edited or surroundings != _pool.surroundings:
            end_workers()
            _pool.surroundings, _pool.sources = surroundings, {}
        _pool.sources |= sources
        self.nodes = [only_node(_probed(wants_gpus, repr(surroundings)), cpus)]

    def worker(self, node: Node, role: Role, index: int) -> Worker:
        gpu = {"build": None, "cpu": ""}[role] if role != "cuda" else list(node.machine.gpus)[index]
        supervisor = _pool.supervisors.setdefault((role, gpu or index), Supervisor(gpu))
        self._used += [] if role == "build" else [supervisor]
        return _LocalWorker(supervisor)

    def release(self) -> None:
        """Wait until nothing is being timed, and free the measuring processes' arrays."""
        for supervisor in self._used:
            supervisor.tell(harness.release)


@functools.cache
def _probed(gpus: bool, surroundings: str) -> devices.Machine:
    """In a child, which has neither this process's libraries nor their settings."""
    work = pickle.dumps(functools.partial(devices.probe, gpus))
    with closing(Sandbox()) as sandbox:
        machine: devices.Machine | Failure = sandbox.run(Job("inspect", work, _JOB_S, {}))
    if isinstance(machine, Failure):
        raise UsageError(f"cannot start a worker process: {machine.message}")
    return machine


class _LocalWorker(Worker):
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    async def stream(self, job: Job, lock: str | None) -> AsyncIterator[Reply | None]:
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        messages: asyncio.Queue[Reply | Exception | None] = asyncio.Queue()
        job = replace(job, directory=os.getcwd())

        def supervise() -> None:
            try:
                for step in self._supervisor.stream(job, lock, lambda: not abandoned.is_set()):
                    loop.call_soon_threadsafe(messages.put_nowait, step)
            except Exception as error:
                loop.call_soon_threadsafe(messages.put_nowait, error)

        in_thread(supervise)
        try:
            while (message := await messages.get()) is None:
                yield None
            if isinstance(message, Exception):
                raise WorkerLostError(cause_of(message))
            yield message
        finally:
            abandoned.set()

    def close(self) -> None:
        """Its jobs have ended with their streams, and its process stays warm."""
