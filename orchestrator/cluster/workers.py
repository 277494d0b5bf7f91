"""The Ray tasks and the Ray actor. Each only supervises a sandbox."""

from collections.abc import Iterator
from contextlib import contextmanager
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


@ray.remote(num_cpus=0)
class DeviceOwner:
    """The only process that measures on its device: one GPU, or all of a node's CPUs."""

    def __init__(self, cpus: int) -> None:
        self._cpus = cpus
        self._sandbox = Sandbox()

    def measure(self, job: Job, restart: bool) -> bytes:
        if restart:
            self._sandbox.close()
        with _reserved(self._cpus):
            return self._sandbox.run(job)


@contextmanager
def _reserved(cpus: int) -> Iterator[None]:
    """Hold this node's CPUs, so that Ray runs nothing here, of this sweep or of another job."""
    if not cpus:
        yield
        return
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    group = placement_group([{"CPU": cpus}], bundle_label_selector=[here])
    try:
        while not group.wait(60):
            pass
        yield
    finally:
        remove_placement_group(group)
