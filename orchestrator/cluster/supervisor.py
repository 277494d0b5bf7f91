"""What a Ray worker does with a job: it takes the machine's locks, and watches a sandbox.

A job's stream has a None as it starts and every second after, and ends with the reply. So the
driver can tell a long job from one that Ray has no room for, and from a node that has gone silent.
"""

import functools
import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack

from orchestrator.cluster.locks import CPU, Locks
from orchestrator.cluster.sandbox import Job, Reply, Sandbox

_BEAT_S = 1.0
_HANDOVER_S = 0.002  # A GPU's next job gets the GIL first, and then Ray for the reply.


class Supervisor:
    def __init__(self) -> None:
        self._sandbox, self._locks, self._turn = Sandbox(), Locks(), threading.Lock()

    def stream(self, job: Job, device: str | None) -> Iterator[Reply | None]:
        """`device` names its lock. Without one, the job times nothing."""
        due, step = 0.0, None
        with self._turn, ExitStack() as held:
            steps = self._locks.acquire(device, held), self._sandbox.follow(job)
            for step in itertools.chain(*steps):
                if step is None and time.monotonic() > due:
                    due = time.monotonic() + _BEAT_S
                    yield None
        if device not in (None, CPU):
            time.sleep(_HANDOVER_S)
        yield step


@functools.cache
def shared_supervisor() -> Supervisor:
    """The one of a process that runs tasks."""
    return Supervisor()
