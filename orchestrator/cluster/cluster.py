"""The machines of a sweep. Embedded Ray starts only once there is work for it."""

import dataclasses
import os
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from orchestrator import devices
from orchestrator.cluster.local import QUIET, LocalHead
from orchestrator.component import Settings
from orchestrator.devices import Device, Machine
from orchestrator.errors import UsageError


class ClusterSettings(Settings):
    kind: Literal["local", "ray"]
    cpus: int | None = Field(default=None, gt=0)
    address: str | None = None


@dataclass(frozen=True)
class Node:
    id: str
    cpus: int  # As Ray counts them.
    gpus: int
    machine: Machine

    def offers(self, device: Device) -> bool:
        if device.kind == "cuda":
            return self.gpus > 0 and device in self.machine.gpus.values()
        cpu = self.machine.cpu
        return (
            0 < device.units <= self.cpus and dataclasses.replace(cpu, units=device.units) == device
        )


class Cluster:
    def __init__(self, settings: ClusterSettings, wants_gpus: bool, stack: ExitStack) -> None:
        self._stack = stack
        self._joined = settings.kind == "ray"
        if self._joined:
            address = _reachable(settings.address or os.environ.get("RAY_ADDRESS") or "auto")
            os.environ.update(QUIET)
            from orchestrator.cluster import session

            stack.enter_context(session.connected(address))
            self.nodes = session.survey()
        else:
            self.nodes = [_this_machine(settings, wants_gpus)]

    def started(self) -> list[Node]:
        """The nodes, with Ray running and connected."""
        if self._joined:
            return self.nodes
        (node,) = self.nodes
        head = LocalHead(node.cpus, list(node.machine.gpus))
        self._stack.callback(head.stop)
        from orchestrator.cluster import session

        self._stack.enter_context(session.connected(head.address()))
        return [dataclasses.replace(node, id=session.own_node_id())]


def _this_machine(settings: ClusterSettings, wants_gpus: bool) -> Node:
    machine = devices.probe(wants_gpus)
    cpus = settings.cpus or machine.cpus
    if cpus > machine.cpus:
        raise UsageError(f"cluster.cpus={cpus}: this machine gives us {machine.cpus}")
    # Ray takes a node's GPUs to be alike, so it gets only those of the first model.
    first = next(iter(machine.gpus.values()), None)
    gpus = {uuid: gpu for uuid, gpu in machine.gpus.items() if gpu == first}
    return Node("", cpus, len(gpus), dataclasses.replace(machine, gpus=gpus))


def _reachable(address: str) -> str:
    """Ray would retry a wrong address for minutes."""
    if address == "auto":
        return address
    host, _, port = address.rpartition(":")
    if not host or "://" in host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(f"cluster.address={address}: expected the head's HOST:PORT, or auto")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise UsageError(f"no Ray cluster answers at {address}: {error}") from error
    return address
