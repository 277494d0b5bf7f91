"""What a worker does with a job: it takes the machine's locks, and watches a sandbox.

A job's stream has a None as it starts and every second after, and ends with the reply. So the
driver can tell a long job from one that Ray has no room for, and from a node that has gone silent.
"""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing

from orchestrator.engine.jobs import CPU_LOCK, Job, Reply
from orchestrator.executors.locks import Locks
from orchestrator.executors.sandbox import Sandbox

_BEAT_S = 1.0
_YIELD_S = 0.002  # A GPU's next job gets the GIL first, and then Ray for the reply.


class Supervisor:
    """Any number of threads may give it jobs, which take turns."""

    def __init__(self, gpu: str | None = None) -> None:
        """Its jobs see only the GPU with this UUID, and with an empty text none."""
        self._visible = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        self._sandbox, self._locks, self._turn = Sandbox(), Locks(), threading.Lock()

    def stream(
        self, job: Job, device: str | None, is_wanted: Callable[[], bool] = lambda: True
    ) -> Generator[Reply | None, None, None]:
        """`device` names its lock, if the job times anything. An unwanted job is ended."""
        job = dataclasses.replace(job, environment=job.environment | self._visible)
        due, step = 0.0, None
        with self._turn, ExitStack() as held:
            watched = held.enter_context(closing(self._sandbox.follow(job)))
            steps = itertools.chain(self._locks.acquire(device, held), watched)
            while is_wanted() and (step := next(steps)) is None:
                if time.monotonic() > due:
                    due = time.monotonic() + _BEAT_S
                    yield None
        if device not in (None, CPU_LOCK):
            time.sleep(_YIELD_S)
        yield step

    def tell(self, work: Callable[[], object]) -> None:
        """Have its process call this, if it has one, once its job has ended."""
        with self._turn:
            self._sandbox.tell(work)

    def close(self) -> None:
        with self._turn:
            self._sandbox.close()
            self._locks.close()
