"""Runs jobs on Ray: on a cluster, or on one that starts here once there is work for it."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.engine.executor import ClusterSettings, Demand, Executor, Role, Worker
from orchestrator.engine.nodes import Node, only_node
from orchestrator.executors.ray import addresses
from orchestrator.executors.ray.node import DRIVERS_NODE, LocalNode, NodeSpec
from orchestrator.util import devices

if TYPE_CHECKING:
    from orchestrator.executors.ray.discovery import NodeDiscovery

# A node has its own GPUs, and its own path to the code that was sent to it.
_OF_THE_NODE = "CUDA_VISIBLE_DEVICES", "PYTHONPATH"


class RayExecutor(Executor):
    """Ray reads its environment on import, so whatever imports it is imported late."""

    def __init__(
        self,
        settings: ClusterSettings,
        pack: Callable[[Path], None],
        wants_gpus: bool,
        stack: ExitStack,
        warn: Callable[[str], None],
        environment: Mapping[str, str],
    ) -> None:
        """`pack` fills a folder with what must travel to other machines.

        `environment` has the variables that the user has set for all jobs.
        """
        self._stack, self._warn, self._is_shared = stack, warn, settings.kind == "ray"
        self.environment = {k: v for k, v in environment.items() if k not in _OF_THE_NODE}
        self._stored: dict[str, object] = {}
        if self._is_shared:
            self._discovery = self._join(settings, pack)
            from orchestrator.executors.ray.relay import NodeLinks

            self._links = NodeLinks(self._stored, lambda: self.delay_s)
            self.nodes = self._discovery.first(settings)
        else:
            self.nodes = [only_node(devices.probe(wants_gpus), settings.cpus)]

    def start(self) -> list[Node]:
        if not self._is_shared:
            (node,) = self.nodes
            head = LocalNode(NodeSpec(node.cpus, list(node.machine.gpus)))
            self._stack.callback(head.stop)
            from orchestrator.executors.ray import connection, discovery

            self._stack.enter_context(connection.connected(head.address(), str(head.folder)))
            self.nodes = [dataclasses.replace(node, id=connection.own_node_id())]
            self._discovery = discovery.NodeDiscovery(self._warn, self.environment, self.nodes)
        return self.nodes

    def living(self, demands: list[Demand]) -> list[Node]:
        return self._discovery.look(demands if self._is_shared else None)

    def worker(self, node: Node, role: Role, index: int) -> Worker:
        from orchestrator.executors.ray.workers import RayWorker

        if not self._is_shared:  # A relay would take longer to start than it saves one machine.
            return RayWorker(node, role, self._stored)
        return self._links.worker(node, role)

    def reserved(self, node: Node) -> AbstractAsyncContextManager[None]:
        from orchestrator.executors.ray.workers import reserved

        return reserved(node) if self._is_shared else super().reserved(node)

    def _join(self, settings: ClusterSettings, pack: Callable[[Path], None]) -> "NodeDiscovery":
        address = settings.address or os.environ.get("RAY_ADDRESS") or "auto"
        addresses.prepare_for(None if address == "auto" else addresses.reached(address))
        from orchestrator.executors.ray import connection, discovery

        folder = None
        if address != "auto" and not (folder := connection.node_here(address)):
            # Ray lets a driver in through a node only.
            own = LocalNode(NodeSpec(0, [], address, joins=True, name=DRIVERS_NODE))
            self._stack.callback(own.stop)
            own.address()
            folder = str(own.folder)
        with tempfile.TemporaryDirectory(prefix="ks-") as working_dir:
            pack(Path(working_dir))
            self._stack.enter_context(connection.connected(address, folder, Path(working_dir)))
        return discovery.NodeDiscovery(self._warn, self.environment)
