"""Ray's tasks, actors and reservations."""

import asyncio
import functools
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.engine.executor import QUEUE_DEPTH, Role, Worker, WorkerLostError
from orchestrator.engine.jobs import Job, Reply
from orchestrator.engine.nodes import Node
from orchestrator.executors.ray.connection import last_line
from orchestrator.executors.sandbox import Sandbox
from orchestrator.executors.supervisor import Supervisor
from orchestrator.util.attachments import Attachment
from orchestrator.util.threads import in_thread


@functools.cache
def _task_supervisor() -> Supervisor:
    """The one of a process that runs tasks."""
    return Supervisor()


def on(node_id: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


@ray.remote(num_cpus=0, max_retries=0)
def inspect(job: Job) -> object:
    with closing(Sandbox()) as sandbox:  # A process that has opened the GPUs isn't kept.
        return sandbox.run(job)


@ray.remote(num_cpus=1, max_retries=0)
def build(job: Job) -> Iterator[Reply | None]:
    """Generate or compile."""
    yield from _task_supervisor().stream(job, None)


class _DeviceActor(Supervisor):
    """The only process that measures on its device: one GPU, or all of a node's CPUs.

    It shows its jobs that GPU alone. Ray doesn't under RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES,
    nor where it finds an AMD GPU too and sets HIP_VISIBLE_DEVICES.
    """

    def __init__(self, gpus: list[str]) -> None:
        """`gpus` are the UUIDs of the node's GPUs, in Ray's order."""
        # `ray.get_gpu_ids` would translate these indices by the variable of the vendor it found.
        worker: Any = ray._private.worker.global_worker
        given = worker.core_worker.resource_ids().get("GPU", ())
        super().__init__(",".join(gpus[index] for index, _ in given if index < len(gpus)))
        self._attachment: Attachment | None = None

    def measure(self, job: Job, lock: str | None, stored: list[Any]) -> Iterator[Reply | None]:
        """`stored` refers to the job's attachment. Outside a list, Ray would read it each time."""
        if job.attachment:
            if (held := self._attachment) != job.attachment:
                held = self._attachment = Attachment(job.attachment.id, ray.get(stored[0]))
            job = replace(job, attachment=held)
        yield from self.stream(job, lock)


_DEVICE_ACTOR = ray.remote(_DeviceActor)


def with_stored_attachment(job: Job, stored: dict[str, Any]) -> Job:
    """Its content goes to Ray's store, if `stored` doesn't refer to it yet."""
    if not (attachment := job.attachment):
        return job
    if attachment.id not in stored:
        stored[attachment.id] = ray.put(attachment.content)
    return replace(job, attachment=Attachment(attachment.id))


class RayWorker(Worker):
    """A builder's jobs are tasks, and a device's go to its actor."""

    def __init__(self, node: Node, role: Role, stored: dict[str, Any]) -> None:
        """`stored` are the sweep's attachments in Ray's store, which a node fetches once."""
        self._stored = stored
        self._task = build.options(**on(node.id))
        self._actor: Any = None
        self._stream: Any = None
        # A builder has one task in Ray at a time, and a device's actor queues its jobs itself.
        self._turn = asyncio.Semaphore(1 if role == "build" else QUEUE_DEPTH)
        if role != "build":  # It holds no CPUs, or its node could not build between measurements.
            options = {"num_cpus": 0, "num_gpus": int(role == "cuda"), **on(node.id)}
            actor = _DEVICE_ACTOR.options(**options, max_concurrency=QUEUE_DEPTH)
            self._actor = actor.remote(list(node.machine.gpus))

    async def stream(self, job: Job, lock: str | None) -> AsyncIterator[Reply | None]:
        try:
            job = with_stored_attachment(job, self._stored)
            stored = [self._stored[job.attachment.id]] if job.attachment else []
            async with self._turn:
                if self._actor:
                    self._stream = self._actor.measure.remote(job, lock, stored)
                else:
                    self._stream = self._task.remote(job)
                async for message in self._stream:
                    yield await message
        except ray.exceptions.RayError as error:
            raise WorkerLostError(last_line(error)) from None

    def close(self) -> None:
        if actor := self._actor:
            in_thread(lambda: ray.kill(actor))
        elif stream := self._stream:
            in_thread(lambda: ray.cancel(stream, force=True))


@asynccontextmanager
async def reserved(node: Node) -> AsyncIterator[None]:
    """Holds a node's CPUs, so that Ray runs nothing there. Ray's calls wait for its head."""
    granted, released = asyncio.Event(), threading.Event()
    loop, here = asyncio.get_running_loop(), {"ray.io/node-id": node.id}

    def hold() -> None:
        group = None
        while not released.is_set():
            try:
                group = group or placement_group([{"CPU": node.cpus}], bundle_label_selector=[here])
                if group.wait(1):
                    loop.call_soon_threadsafe(granted.set)
                    released.wait()
            except Exception:  # Ray has several for a head that doesn't answer.
                released.wait(1)
        if group:
            remove_placement_group(group)

    in_thread(hold)
    try:
        await granted.wait()
        yield
    finally:
        released.set()
