"""Ray's tasks, actors and reservations."""

import dataclasses
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.nodes import Node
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


class _Owner(Supervisor):
    """The only process that measures on its device: one GPU, or all of a node's CPUs.

    It shows its jobs that GPU alone. Ray doesn't under RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES,
    nor where it finds an AMD GPU too and sets HIP_VISIBLE_DEVICES.
    """

    def __init__(self, gpus: list[str]) -> None:
        """`gpus` are the UUIDs of the node's GPUs, in Ray's order."""
        super().__init__()
        # `ray.get_gpu_ids` would translate these indices by the variable of the vendor it found.
        worker: Any = ray._private.worker.global_worker
        given = worker.core_worker.resource_ids().get("GPU", ())
        self._visible = ",".join(gpus[index] for index, _ in given if index < len(gpus))

    def stream(self, job: Job, device: str | None) -> Iterator[Reply | None]:
        environment = job.environment | {"CUDA_VISIBLE_DEVICES": self._visible}
        yield from super().stream(dataclasses.replace(job, environment=environment), device)


_OWNER = ray.remote(_Owner)


def device_owner(node: Node, gpus: int) -> Any:
    """It holds no CPUs itself, or nothing could be built on its node between measurements."""
    options = {"num_cpus": 0, "num_gpus": gpus, "max_concurrency": DEPTH}
    return _OWNER.options(**options, **on(node.id)).remote(list(node.machine.gpus))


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
