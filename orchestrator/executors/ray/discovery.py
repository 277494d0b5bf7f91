"""Keeps track of which nodes a cluster has, and of what they are."""

import dataclasses
import itertools
import pickle
import time
from collections.abc import Callable, Iterable
from typing import Any

import ray

from orchestrator.engine import nodes
from orchestrator.engine.executor import ClusterSettings, Demand
from orchestrator.engine.jobs import Job
from orchestrator.engine.nodes import Node
from orchestrator.executors.ray import workers
from orchestrator.executors.ray.autoscaling import NodeRequests
from orchestrator.executors.ray.connection import last_line
from orchestrator.util.errors import Failure, UsageError

_INSPECTION_S = 120
_RETRY_S = 60
_STRAGGLER_S = 60  # A sweep then starts with the nodes that have answered.


class NodeDiscovery:
    """Asks each new node for its devices and compilers."""

    def __init__(
        self, warn: Callable[[str], None], environment: dict[str, str], known: Iterable[Node] = ()
    ) -> None:
        """`environment` is the user's for all jobs. It may change which compilers a node has."""
        self._warn, self.environment = warn, environment
        self._job = Job("inspect", pickle.dumps(nodes.describe), _INSPECTION_S, environment)
        self._known = {node.id: node for node in known}
        self._asked: dict[str, Any] = {}
        self._refused: dict[str, tuple[float, str]] = {}  # When, and why.
        self._resources: dict[str, dict[str, float]] = {}  # Of each living node.
        self._requests = NodeRequests()

    def first(self, settings: ClusterSettings) -> list[Node]:
        """Waits until there are enough nodes and GPUs, and until all nodes have answered."""
        started, least = time.monotonic(), settings.min_nodes
        while True:
            found, waited = self.look(), time.monotonic() - started
            gpus = sum(len(node.machine.gpus) for node in found)
            present = sum(int(own.get("GPU", 0)) for own in self._resources.values())
            self._requests.ask_for_gpus(settings.min_gpus - present, self._resources)
            count, wanted = len(found), f"cluster.min_nodes={least} nodes"
            if gpus < settings.min_gpus:
                count, wanted = gpus, f"cluster.min_gpus={settings.min_gpus} GPUs"
            elif count >= least and (not self._asked or waited > _STRAGGLER_S):
                return found
            expects_more = least > 1 or settings.min_gpus
            if not found and not self._asked and (self._refused or not expects_more):
                causes = [cause for _, cause in self._refused.values()]
                raise UsageError(causes[0] if causes else "the Ray cluster has no node with a CPU")
            if waited > settings.wait + _STRAGGLER_S * bool(self._asked):
                raise UsageError(
                    f"{count} of {wanted} have answered within {settings.wait:g} s (cluster.wait)"
                )
            if not self._asked:
                self._warn(f"waiting for {wanted}: there are {count}")
            time.sleep(0.1 if self._asked else 1)

    def look(self, demands: list[Demand] | None = None) -> list[Node]:
        """The living nodes that can work for us. A new one is among them once it has answered."""
        alive = {entry["NodeID"]: entry for entry in ray.nodes() if entry["Alive"]}
        self._resources = {id_: entry["Resources"] for id_, entry in alive.items()}
        living = {
            id_: alive[id_] for id_, own in self._resources.items() if {"CPU", "GPU"} & {*own}
        }
        self._asked = {id_: probe for id_, probe in self._asked.items() if id_ in living}
        for id_ in living.keys() - self._known.keys() - self._asked.keys():
            if id_ not in self._refused or time.monotonic() > self._refused[id_][0]:
                self._asked[id_] = workers.inspect.options(**workers.on(id_)).remote(self._job)
        for id_, probe in list(self._asked.items()):
            if ray.wait([probe], timeout=0)[0]:
                del self._asked[id_]
                self._admit(living[id_], probe)
        found = [node for id_, node in self._known.items() if id_ in living]
        if demands is not None and not self._asked:  # A new node may yet meet them.
            self._requests.ask(demands, found, self._resources)
        return found

    def _admit(self, entry: dict[str, Any], probe: Any) -> None:
        id_, name, resources = entry["NodeID"], entry["NodeManagerHostname"], entry["Resources"]
        try:
            answer = ray.get(probe)
            cause = answer.message if isinstance(answer, Failure) else None
        except ray.exceptions.RayError as error:
            cause = last_line(error)
        if not cause and answer[0] != nodes.own_code():
            cause = "it imports another version than the one that was sent"
        if cause:
            message = f"node {name} cannot run kernelsweep: {cause}"
            self._refused[id_] = time.monotonic() + _RETRY_S, message
            self._warn(message)
            return
        machine, count = answer[1], int(resources.get("GPU", 0))
        gpus = dict(itertools.islice(machine.gpus.items(), count))  # Ray gives out the first.
        cpus = int(resources.get("CPU", 0))
        self._known[id_] = Node(id_, cpus, dataclasses.replace(machine, gpus=gpus))
