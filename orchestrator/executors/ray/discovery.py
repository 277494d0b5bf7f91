"""Keeps track of which nodes a cluster has, and of what they are."""

import dataclasses
import itertools
import pickle
import time
from collections.abc import Callable, Iterable
from typing import Any

import ray

from orchestrator.engine import nodes
from orchestrator.engine.jobs import Job
from orchestrator.engine.nodes import Node
from orchestrator.executors.ray import workers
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

    def first(self, least: int, patience_s: float) -> list[Node]:
        """Waits until there are so many nodes, and until those that are there have answered."""
        started = time.monotonic()
        while True:
            found, waited = self.look(), time.monotonic() - started
            if len(found) >= least and (not self._asked or waited > _STRAGGLER_S):
                return found
            if not found and not self._asked and (self._refused or least == 1):
                causes = [cause for _, cause in self._refused.values()]
                raise UsageError(causes[0] if causes else "the Ray cluster has no node with a CPU")
            if waited > patience_s + _STRAGGLER_S * bool(self._asked):
                raise UsageError(
                    f"{len(found)} of cluster.min_nodes={least} nodes have answered "
                    f"within {patience_s:g} s (cluster.wait)"
                )
            if not self._asked:
                self._warn(f"waiting for cluster.min_nodes={least} nodes: there are {len(found)}")
            time.sleep(0.1 if self._asked else 1)

    def look(self) -> list[Node]:
        """The living nodes that can work for us. A new one is among them once it has answered."""
        living = {
            entry["NodeID"]: entry
            for entry in ray.nodes()
            if entry["Alive"] and {"CPU", "GPU"} & entry["Resources"].keys()
        }
        self._asked = {id_: probe for id_, probe in self._asked.items() if id_ in living}
        for id_ in living.keys() - self._known.keys() - self._asked.keys():
            if id_ not in self._refused or time.monotonic() > self._refused[id_][0]:
                self._asked[id_] = workers.inspect.options(**workers.on(id_)).remote(self._job)
        for id_, probe in list(self._asked.items()):
            if ray.wait([probe], timeout=0)[0]:
                del self._asked[id_]
                self._admit(living[id_], probe)
        return [node for id_, node in self._known.items() if id_ in living]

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
