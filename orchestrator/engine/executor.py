"""The interface between the scheduler and the machines that run its jobs."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Literal, NamedTuple

from pydantic import Field

from orchestrator.engine.jobs import Job, Reply
from orchestrator.engine.nodes import Node
from orchestrator.util.component import Settings
from orchestrator.util.devices import Device

Role = Literal["build", "cpu", "cuda"]
# A GPU's next jobs wait at its worker, so it waits neither for the driver nor for Ray.
QUEUE_DEPTH = 6


class ClusterSettings(Settings):
    """The keys under `cluster`."""

    kind: Literal["none", "local", "ray"]
    cpus: int | None = Field(default=None, gt=0)
    address: str | None = None
    min_nodes: int = Field(default=1, gt=0)
    min_gpus: int = Field(default=0, ge=0, le=4096)
    autoscale: bool = True
    wait: float = Field(default=600, ge=0)
    silence: float = Field(default=30, ge=3)
    job_memory: float | None = Field(default=None, gt=0)


class Demand(NamedTuple):
    """So many more of a device to time on or, without one, of CPUs to build on."""

    slots: int
    device: Device | None


class WorkerLostError(Exception):
    """A worker or its node has ended, whatever became of its job."""


class Worker(ABC):
    """Runs the jobs of one slot: those of a CPU that builds, or of a device that is timed."""

    @abstractmethod
    def stream(self, job: Job, lock: str | None) -> AsyncIterator[Reply | None]:
        """A None every second once the job has started, and then its reply.

        `lock` names the device that the job times.
        """

    @abstractmethod
    def close(self) -> None:
        """End its jobs, and give up its device."""


class Executor(ABC):
    """The nodes of a sweep, and the workers on them."""

    nodes: list[Node]  # As they were at the start.
    environment: dict[str, str]  # The variables that all jobs get.
    delay_s = 0.0  # For so long jobs and replies may wait, in order to travel with others.

    def start(self) -> list[Node]:
        """Called before the first job, so that a sweep that needs none starts nothing."""
        return self.nodes

    def living(self, demands: list[Demand]) -> list[Node]:
        """The nodes that there are now. It asks for further ones if it can, and may block."""
        return self.nodes

    @abstractmethod
    def worker(self, node: Node, role: Role, index: int) -> Worker:
        """For that slot among the node's slots of this role."""

    def reserved(self, node: Node) -> AbstractAsyncContextManager[None]:
        """Inside it, no other user of the cluster has work on the node's CPUs."""
        return nullcontext()
