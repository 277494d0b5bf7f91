"""The machines of a sweep. Embedded Ray starts only once there is work for it."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from orchestrator import devices
from orchestrator.cluster import addresses
from orchestrator.cluster.local import DRIVERS_NODE, LocalNode, NodeSpec
from orchestrator.cluster.nodes import Node
from orchestrator.component import Settings
from orchestrator.errors import UsageError

if TYPE_CHECKING:
    from orchestrator.cluster.survey import Survey

# A node has its own GPUs, and its own path to the code that was sent to it.
_OF_THE_NODE = "CUDA_VISIBLE_DEVICES", "PYTHONPATH"


class ClusterSettings(Settings):
    kind: Literal["local", "ray"]
    cpus: int | None = Field(default=None, gt=0)
    address: str | None = None
    min_nodes: int = Field(default=1, gt=0)
    wait: float = Field(default=600, ge=0)
    silence: float = Field(default=30, ge=3)
    job_memory: float | None = Field(default=None, gt=0)


class Cluster:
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
        self._stack, self._warn = stack, warn
        self._environment = {k: v for k, v in environment.items() if k not in _OF_THE_NODE}
        self._survey: Survey | None = None
        if settings.kind == "ray":
            self._survey = self._join(settings, pack)
            self.nodes = self._survey.first(settings.min_nodes, settings.wait)
        else:
            self.nodes = [_this_machine(settings, wants_gpus)]

    def started(self) -> "Survey":
        """With Ray running and connected."""
        if self._survey:
            return self._survey
        (node,) = self.nodes
        head = LocalNode(NodeSpec(node.cpus, list(node.machine.gpus)))
        self._stack.callback(head.stop)
        from orchestrator.cluster import session, survey

        self._stack.enter_context(session.connected(head.address(), str(head.folder)))
        self.nodes = [dataclasses.replace(node, id=session.own_node_id())]
        return survey.Survey(self._warn, self._environment, self.nodes)

    def _join(self, settings: ClusterSettings, pack: Callable[[Path], None]) -> "Survey":
        address = settings.address or os.environ.get("RAY_ADDRESS") or "auto"
        addresses.prepare_for(None if address == "auto" else addresses.reached(address))
        from orchestrator.cluster import session, survey

        folder = None
        if address != "auto" and not (folder := session.node_here(address)):
            # Ray lets a driver in through a node only.
            own = LocalNode(NodeSpec(0, [], address, joins=True, name=DRIVERS_NODE))
            self._stack.callback(own.stop)
            own.address()
            folder = str(own.folder)
        with tempfile.TemporaryDirectory(prefix="ks-") as parcel:
            pack(Path(parcel))
            self._stack.enter_context(session.connected(address, folder, Path(parcel)))
        return survey.Survey(self._warn, self._environment)


def _this_machine(settings: ClusterSettings, wants_gpus: bool) -> Node:
    machine = devices.probe(wants_gpus)
    cpus = settings.cpus or machine.cpus
    if cpus > machine.cpus:
        raise UsageError(f"cluster.cpus={cpus}: this machine gives us {machine.cpus}")
    return Node("", cpus, machine)
