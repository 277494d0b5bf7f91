"""Carries a node's jobs and replies in batches.

A job costs its caller 3 to 4 ms in Ray, and a plain call of an actor 1 ms. So on a cluster, each
node has an actor that makes the calls for its jobs, and the driver talks to that alone.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, NamedTuple

import ray

from orchestrator.engine.executor import Role, Worker, WorkerLostError
from orchestrator.engine.jobs import Job, Reply
from orchestrator.engine.nodes import Node
from orchestrator.executors.ray import build_files, workers
from orchestrator.executors.ray.build_files import FileLostError, StoredFile, StoredFiles
from orchestrator.executors.ray.connection import last_line
from orchestrator.util.threads import in_thread

_Message = Reply | StoredFile | WorkerLostError | FileLostError | None
_News = list[tuple[int, _Message]]  # Each with the number of its job.


class _Order(NamedTuple):
    """A job for a worker or, without one, that worker's end."""

    worker: int
    role: Role
    job: Job | None = None
    lock: str | None = None
    number: int = 0  # Of the job.


@ray.remote(num_cpus=0)
class _Relay:
    """The node's side. The workers that it starts end with it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._workers: dict[int, tuple[Worker, set[asyncio.Task[None]]]] = {}
        self._stored: dict[str, Any] = {}
        self._news: _News = []
        self._has_news = asyncio.Event()

    async def take(self, orders: list[_Order], stored: dict[str, Any]) -> None:
        self._stored |= stored
        for order in orders:
            if order.worker not in self._workers:
                worker = workers.RayWorker(self._node, order.role, self._stored)
                self._workers[order.worker] = worker, set()
            own, tasks = self._workers[order.worker]
            if order.job:
                tasks.add(task := asyncio.create_task(self._follow(own, order.job, order)))
                task.add_done_callback(tasks.discard)
                continue
            for task in tasks:
                task.cancel()
            self._workers.pop(order.worker)[0].close()

    async def news(self, delay_s: float) -> _News:
        """Once there is any, and no sooner than after the delay."""
        await asyncio.sleep(delay_s)
        await self._has_news.wait()
        self._has_news.clear()
        news, self._news = self._news, []
        return news

    async def _follow(self, worker: Worker, job: Job, order: _Order) -> None:
        try:
            job = replace(job, files=await build_files.fetched(job.files))
            async for message in worker.stream(job, order.lock):
                for file in build_files.store(message.files if message else ()):
                    self._tell(order.number, file)
                self._tell(order.number, message)
        except FileLostError as error:
            self._tell(order.number, error)
        except Exception as error:
            self._tell(order.number, WorkerLostError(last_line(error)))

    def _tell(self, number: int, message: _Message) -> None:
        self._news.append((number, message))
        self._has_news.set()


class NodeLinks:
    """The driver's links to all nodes that work for it."""

    def __init__(self, stored: dict[str, Any], delay_s: Callable[[], float]) -> None:
        """`delay_s` says for how long jobs and replies may wait for others."""
        self._shared = stored, StoredFiles(), delay_s
        self._links: dict[str, _NodeLink] = {}

    def worker(self, node: Node, role: Role) -> Worker:
        if node.id not in self._links or self._links[node.id].end_cause:
            self._links[node.id] = _NodeLink(node, *self._shared)
        return self._links[node.id].worker(role)


class _NodeLink:
    """The driver's side. It ends with its last worker, so that an autoscaler sees the node idle."""

    def __init__(
        self, node: Node, stored: dict[str, Any], files: StoredFiles, delay_s: Callable[[], float]
    ) -> None:
        self._relay: Any = _Relay.options(**workers.on(node.id)).remote(node)  # type: ignore[attr-defined]
        self._stored, self._files, self._delay_s = stored, files, delay_s
        self._numbers = itertools.count()
        self._workers: set[int] = set()
        self._orders: list[_Order] = []
        self._has_orders = asyncio.Event()
        self._inboxes: dict[int, asyncio.Queue[_Message]] = {}
        self.end_cause: str | None = None
        self._tasks = [asyncio.create_task(self._repeat(s)) for s in (self._send, self._receive)]

    def worker(self, role: Role) -> Worker:
        self._workers.add(number := next(self._numbers))
        return _RelayedWorker(self, _Order(number, role))

    async def stream(self, order: _Order, job: Job) -> AsyncIterator[Reply | None]:
        if self.end_cause:
            raise WorkerLostError(self.end_cause)
        number, job = next(self._numbers), workers.with_stored_attachment(job, self._stored)
        inbox = self._inboxes[number] = asyncio.Queue()
        order = order._replace(job=job, number=number)
        lighter = replace(job, files=self._files.by_reference(job.files)) if job.files else job
        self._give(order._replace(job=lighter))
        try:
            while not isinstance(message := await inbox.get(), Reply):
                if message is None:
                    yield None
                elif isinstance(message, StoredFile):
                    self._files.add(message)
                elif isinstance(message, FileLostError):
                    self._files.forget(job.files)
                    self._give(order)
                else:
                    raise message
            yield message
        finally:
            del self._inboxes[number]

    def close(self, order: _Order) -> None:
        self._workers.discard(order.worker)
        self._give(order)
        if not self._workers:
            self._end("it has no work")

    def _give(self, order: _Order) -> None:
        self._orders.append(order)
        self._has_orders.set()

    async def _repeat(self, step: Callable[[], Any]) -> None:
        try:
            while True:
                await step()
        except ray.exceptions.RayError as error:
            self._end(last_line(error))

    async def _send(self) -> None:
        await self._has_orders.wait()
        await asyncio.sleep(self._delay_s())
        self._has_orders.clear()
        orders, self._orders = self._orders, []
        ids = {o.job.attachment.id for o in orders if o.job and o.job.attachment}
        await self._relay.take.remote(orders, {id_: self._stored[id_] for id_ in ids})

    async def _receive(self) -> None:
        for number, message in await self._relay.news.remote(self._delay_s()):
            if inbox := self._inboxes.get(number):
                inbox.put_nowait(message)

    def _end(self, cause: str) -> None:
        if not self.end_cause:
            self.end_cause = cause
            for inbox in self._inboxes.values():
                inbox.put_nowait(WorkerLostError(cause))
            for task in self._tasks:
                task.cancel()
            in_thread(lambda: ray.kill(self._relay))


class _RelayedWorker(Worker):
    def __init__(self, link: _NodeLink, order: _Order) -> None:
        self._link, self._order = link, order

    def stream(self, job: Job, lock: str | None) -> AsyncIterator[Reply | None]:
        return self._link.stream(self._order._replace(lock=lock), job)

    def close(self) -> None:
        self._link.close(self._order)
