"""Processes beside the driver that make and write a large sweep's files."""

import math
import os
import pickle
import signal
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from queue import LifoQueue
from typing import Any, TypeVar

from orchestrator.engine.jobs import Job
from orchestrator.executors.sandbox import Sandbox
from orchestrator.measure import cpu
from orchestrator.util.errors import Failure, Status, failure_of
from orchestrator.util.threads import in_thread

T = TypeVar("T")
_PART = 1000


class LongList(list[T]):
    """It is pickled in parts. All at once, 100,000 rows would take the driver 140 MiB more."""

    def __reduce__(self) -> tuple[Callable[[list[bytes]], list[T]], tuple[list[bytes]]]:
        parts = (self[start : start + _PART] for start in range(0, len(self), _PART))
        return _joined, ([zlib.compress(pickle.dumps(part), 1) for part in parts],)


def _joined(parts: list[bytes]) -> list[Any]:
    return [item for part in parts for item in pickle.loads(zlib.decompress(part))]


class WriterPool(AbstractContextManager["WriterPool"]):
    """A process starts only when all others are busy. Without any, the caller does the work."""

    def __init__(self, size: int, warn: Callable[[str], None]) -> None:
        self.size, self._warn = size, warn
        self._all = [Sandbox() for _ in range(size)]
        self._idle: LifoQueue[Sandbox] = LifoQueue()
        for sandbox in self._all:
            self._idle.put(sandbox)
        self._is_closed = False

    def __exit__(self, *_: object) -> None:
        """Work that is under way fails."""
        self._is_closed = True
        for sandbox in self._all:
            sandbox.send_signal(signal.SIGKILL)
        while self._all:
            self._all.remove(sandbox := self._idle.get())
            sandbox.close()

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        if self.size:
            return in_thread(partial(self.run, work))
        done: Future[T] = Future()
        done.set_result(work())
        return done

    def run(self, work: Callable[[], T]) -> T:
        """If its process fails, the work is done again in this one."""
        if not self.size:
            return work()
        value: T | Failure = self._in_process(work)
        if not isinstance(value, Failure):
            return value
        if self._is_closed:
            raise InterruptedError
        self._warn(f"a process that writes results failed, so the driver does ({value.message})")
        return work()

    def _in_process(self, work: Callable[[], T]) -> T | Failure:
        sandbox = self._idle.get()
        try:
            if self._is_closed:
                raise InterruptedError
            job = Job(
                "writing",
                pickle.dumps(work),
                math.inf,
                cpu.environment(threads=1),
                directory=os.getcwd(),
            )
            value: T | Failure = sandbox.run(job)
            return value
        except Exception as error:
            return failure_of(error, Status.RUNTIME_ERROR)
        finally:
            self._idle.put(sandbox)
