"""What runs on the nodes. The tasks and the actor only supervise sandboxes.

A job's stream has a None as it starts and every second after, and ends with the reply. So the
driver can tell a long job from one that Ray has no room for, and from a node that has gone silent.
"""

import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster import locks
from orchestrator.cluster.sandbox import Job, Reply, Sandbox, shared_sandbox

_BEAT_S = 1.0


def on(node_id: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def _stream(sandbox: Sandbox, job: Job, device: str | None) -> Iterator[Reply | None]:
    yield None
    due, step = time.monotonic() + _BEAT_S, None
    with ExitStack() as held:
        for step in itertools.chain(locks.acquire(device, held), sandbox.follow(job)):
            if step is None and time.monotonic() > due:
                due = time.monotonic() + _BEAT_S
                yield None
    yield step


@ray.remote(num_cpus=0, max_retries=0)
def inspect(job: Job) -> bytes:
    with closing(Sandbox()) as sandbox:  # A process that has opened the GPUs isn't kept.
        return sandbox.run(job)


@ray.remote(num_cpus=1, max_retries=0)
def build(job: Job) -> Iterator[Reply | None]:
    """Generate or compile."""
    yield from _stream(shared_sandbox(), job, None)


class DeviceOwner:
    """The only process that measures on its device: one GPU, or all of a node's CPUs."""

    def __init__(self) -> None:
        self._sandbox = Sandbox()

    def measure(self, job: Job, device: str | None) -> Iterator[Reply | None]:
        """`device` names its lock. Without one, the job times nothing."""
        yield from _stream(self._sandbox, job, device)


_RemoteOwner = ray.remote(DeviceOwner)


def device_owner(node_id: str, gpus: int) -> Any:
    """It holds no CPUs itself, or nothing could be built on its node between measurements."""
    return _RemoteOwner.options(num_cpus=0, num_gpus=gpus, **on(node_id)).remote()


class Reservation:
    """Holds a node's CPUs, so that Ray runs nothing there, of this sweep or of another job.

    Its calls wait for Ray's head.
    """

    def __init__(self, node_id: str, cpus: int) -> None:
        here = {"ray.io/node-id": node_id}
        self._group = placement_group([{"CPU": cpus}], bundle_label_selector=[here])

    def granted(self, seconds: float) -> bool:
        return bool(self._group.wait(seconds))

    def release(self) -> None:
        remove_placement_group(self._group)
