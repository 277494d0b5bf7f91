"""Ray's tasks, actors and reservations."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.sandbox import Job, Reply, Sandbox
from orchestrator.cluster.supervisor import Supervisor, shared_supervisor

# A GPU's next jobs wait in threads of its owner, so the GPU waits neither for the driver nor Ray.
DEPTH = 6


def on(node_id: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


@ray.remote(num_cpus=0, max_retries=0)
def inspect(job: Job) -> bytes:
    with closing(Sandbox()) as sandbox:  # A process that has opened the GPUs isn't kept.
        return sandbox.run(job)


@ray.remote(num_cpus=1, max_retries=0)
def build(job: Job) -> Iterator[Reply | None]:
    """Generate or compile."""
    yield from shared_supervisor().stream(job, None)


# The only process that measures on its device: one GPU, or all of a node's CPUs.
_Owner = ray.remote(Supervisor)


def device_owner(node_id: str, gpus: int) -> Any:
    """It holds no CPUs itself, or nothing could be built on its node between measurements."""
    options = {"num_cpus": 0, "num_gpus": gpus, "max_concurrency": DEPTH}
    return _Owner.options(**options, **on(node_id)).remote()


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
