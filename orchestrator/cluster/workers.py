"""What runs on the nodes. The tasks and the actor only supervise sandboxes."""

import asyncio
from typing import TYPE_CHECKING, Any

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.sandbox import Job, Sandbox, shared_sandbox

if TYPE_CHECKING:
    from orchestrator.devices import Machine


def on(node_id: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def own_code() -> str:
    from orchestrator.keys import PACKAGE, code_digest

    return code_digest([PACKAGE])


@ray.remote(num_cpus=0, max_calls=1)  # A worker that has opened the GPUs isn't kept.
def describe() -> "tuple[str, Machine]":
    from orchestrator.devices import probe

    return own_code(), probe()


@ray.remote(num_cpus=1, max_retries=0)
def build(job: Job) -> bytes:
    """Generate or compile."""
    return shared_sandbox().run(job)


class DeviceOwner:
    """The only process that measures on its device: one GPU, or all of a node's CPUs."""

    def __init__(self) -> None:
        self._sandbox = Sandbox()

    def measure(self, job: Job, restart: bool) -> bytes:
        if restart:
            self._sandbox.close()
        return self._sandbox.run(job)


_RemoteOwner = ray.remote(DeviceOwner)


def device_owner(node_id: str, gpus: int) -> Any:
    """It holds no CPUs itself, or nothing could be built on its node between measurements."""
    return _RemoteOwner.options(num_cpus=0, num_gpus=gpus, **on(node_id)).remote()


class Reservation:
    """Holds a node's CPUs, so that Ray runs nothing there, of this sweep or of another job."""

    def __init__(self, node_id: str, cpus: int) -> None:
        here = {"ray.io/node-id": node_id}
        self._node_id = node_id
        self._group = placement_group([{"CPU": cpus}], bundle_label_selector=[here])

    async def granted(self) -> None:
        while not await asyncio.to_thread(self._group.wait, 1):
            if self._node_id not in living_node_ids():
                raise ray.exceptions.NodeDiedError("the node died")

    def release(self) -> None:
        remove_placement_group(self._group)


def living_node_ids() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}
