"""Connects to Ray, and finds out what its nodes are."""

import logging
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from orchestrator.cluster import workers
from orchestrator.cluster.cluster import Node
from orchestrator.errors import UsageError


@contextmanager
def connected(address: str) -> Iterator[None]:
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        with warnings.catch_warnings(action="ignore"):
            ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
    except (ConnectionError, ray.exceptions.RayError, RuntimeError, ValueError) as error:
        raise UsageError(f"cannot join Ray at {address}: {_last_line(error)}") from error
    signal.signal(signal.SIGTERM, on_termination)  # Ray puts in a handler of its own.
    try:
        yield
    finally:
        ray.shutdown()


def own_node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def survey() -> list[Node]:
    """The nodes that have CPUs. Each must run the driver's code, which the keys stand for."""
    usable = [
        node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1
    ]
    if not usable:
        raise UsageError("the Ray cluster has no node with a CPU")
    probes = [workers.describe.options(**workers.on(node["NodeID"])).remote() for node in usable]
    nodes = []
    for node, probe in zip(usable, probes, strict=True):
        name, resources = node["NodeManagerHostname"], node["Resources"]
        try:
            code, machine = ray.get(probe)
        except ray.exceptions.RayError as error:
            raise UsageError(f"node {name} cannot run kernelsweep: {_last_line(error)}") from error
        if code != workers.own_code():
            raise UsageError(f"node {name} has another version of kernelsweep than this machine")
        cpus, gpus = int(resources["CPU"]), int(resources.get("GPU", 0))
        nodes.append(Node(node["NodeID"], cpus, gpus, machine))
    return nodes


def _last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
