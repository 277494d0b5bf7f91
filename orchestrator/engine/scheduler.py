"""Runs jobs on an executor, and moves them when a worker, a node or a link is lost."""

import asyncio
import pickle
import platform
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from orchestrator.engine.demand import PointCounts, demands
from orchestrator.engine.executor import ClusterSettings, Executor, WorkerLostError
from orchestrator.engine.job_queue import Need, PendingJob
from orchestrator.engine.jobs import CPU_LOCK, Job, Reply, error_status, pickled
from orchestrator.engine.nodes import Node, given_gpu
from orchestrator.engine.profile import DeviceTime, SweepProfile
from orchestrator.engine.slots import JobQueues, NodeSlots, Run, Slot
from orchestrator.measure import cpu
from orchestrator.measure.records import Measurement
from orchestrator.util.attachments import Attachment
from orchestrator.util.devices import Device
from orchestrator.util.errors import Crash, Failure, Status
from orchestrator.util.threads import in_thread

T = TypeVar("T")
Pause = Callable[[], AbstractAsyncContextManager[None]]

_ATTEMPTS = 3  # For a job whose worker is lost. A job that fails by itself runs once.
_CLAIM_S = 300
_IDLE_S = 120  # A slot that has had no job for so long goes back to a shared cluster.
_LONGEST_DELAY_S = 0.4
# Even if the devices have no reserve: a driver that is their limit must not do without batches.
_DELAY_AT_FULL_LOAD_S = 0.2
_TRIPS = 6  # From a point's start to its device, a job or a reply may be delayed so often.
_BUILD_ENVIRONMENT = cpu.environment(threads=1)


class Scheduler:
    """Queues the jobs of all points, and gives them to the executor's workers."""

    def __init__(
        self,
        settings: ClusterSettings,
        executor: Executor,
        tasks: asyncio.TaskGroup,
        pause: Pause,
        profile: SweepProfile,
        warn: Callable[[str], None],
    ) -> None:
        """`pause` keeps the driver's own work off its CPU while that is being timed."""
        self._settings, self._executor, self._tasks = settings, executor, tasks
        self._pause, self._profile, self._warn = pause, profile, warn
        self._queues = JobQueues(self._start, lambda node: tasks.create_task(self._hold(node)))
        self._preludes: dict[Device, bytes] = {}
        self._clocks: dict[tuple[str, str, int], DeviceTime] = {}
        self._lacking: Counter[Need] = Counter()  # Seconds for which no slot has been there.
        self._last_loss = ""
        self._load = 0.0  # The share of a core that the driver has used in the last second.
        self._due = asyncio.Event()
        self._update_nodes(executor.start())
        tasks.create_task(self._dispatch_when_due())

    @property
    def builders(self) -> int:
        return max(1, sum(len(node.builders) for node in self._queues.nodes.values()))

    def devices(self, device: Device) -> int:
        return len(self._queues.slots(Need(device)))

    async def build(
        self, stage: str, work: Callable[[], T], timeout: float, need: Need, rank: int
    ) -> T | Failure:
        """Work of a lower rank goes first."""
        job = partial(self._job, stage, work, timeout, None)
        value: T | Crash = await self._run(PendingJob(need, stage, job, "", rank))
        return value.failure if isinstance(value, Crash) else value

    async def measure(
        self,
        device: Device,
        order: Callable[[], Callable[[], Measurement]],
        timeout: float,
        affinity: str,
        attachment: Attachment | None = None,
    ) -> Measurement | Crash:
        """`order` gives the work once the device is free. Work of one affinity runs in a row."""

        def job() -> Job:
            return replace(self._job("measure", order(), timeout, device), attachment=attachment)

        pending = PendingJob(Need(device), "measure", job, affinity)
        value: Measurement | Crash = await self._run(pending)
        return value

    def expect(self, device: Device, imports: Callable[[], object]) -> None:
        """Start one more measuring process and do its imports now, beside the builds."""
        self._preludes[device] = pickle.dumps(imports)
        self._queues.claim_one(Need(device))

    async def watch(
        self, on_growth: Callable[[], None], points: Callable[[], Mapping[Device, PointCounts]]
    ) -> None:
        """Run this beside the jobs. It counts its own ticks, so a paused driver sees no silence."""
        look: Future[list[Node]] | None = None
        unanswered = 0
        try:
            while True:
                cpu_s = time.process_time()
                await asyncio.sleep(1)
                self._load = time.process_time() - cpu_s
                unanswered += 1
                if look and look.done() and not look.exception():
                    unanswered = 0
                    self._update_nodes(look.result())
                    on_growth()
                elif unanswered > self._settings.silence:
                    self._warn("Ray's head does not answer")
                    self._update_nodes([])
                if not look or look.done():
                    lacking = demands(self._queues, points()) if self._settings.autoscale else []
                    look = in_thread(partial(self._executor.living, lacking))
                for node in self._queues.nodes.values():
                    self._tick(node)
                for need in self._queues.waiting:
                    self._watch_need(need)
                self._dispatch()
        finally:
            for clock in self._clocks.values():
                clock.want(False)

    def _job(
        self, stage: str, work: Callable[[], object], timeout: float, device: Device | None
    ) -> Job:
        environment = {} if device else _BUILD_ENVIRONMENT
        if device and device.kind == "cpu":  # Triton settles on its interpreter at its import.
            environment = cpu.environment(device.units) | {"TRITON_INTERPRET": "1"}
        environment = self._executor.environment | environment  # Ours win over the user's.
        prelude = self._preludes.get(device, b"") if device else b""
        most_bytes = int((self._settings.job_memory or 0) * 2**30) or None
        data, files = pickled(work)
        return Job(stage, data, timeout, environment, prelude, most_bytes, files=files)

    async def _run(self, pending: PendingJob) -> Any:
        self._queues.waiting[pending.need].add(pending)
        self._due.set()
        return await pending.value

    async def _dispatch_when_due(self) -> None:
        while await self._due.wait():
            self._due.clear()
            self._dispatch()
            if delay_s := self._executor.delay_s:  # A dispatch looks at every slot.
                await asyncio.sleep(delay_s / 4)

    def _dispatch(self) -> None:
        queues = self._queues
        queues.dispatch(self._executor.delay_s)
        delay_s = max(queues.reserve_s / _TRIPS, self._load * _DELAY_AT_FULL_LOAD_S)
        self._executor.delay_s = min(delay_s, _LONGEST_DELAY_S) * (self._settings.kind == "ray")
        wanted: set[Slot] = set()
        for need, queue in queues.waiting.items():
            if queue and self._lacking[need] > self._settings.wait:
                self._give_up(need)
            if queue and need.tools is None:
                wanted.update(queues.slots(need))
        for node in queues.nodes.values():
            for slot in (node.cpu, *node.gpus):
                if slot.clock:
                    has_work = slot in wanted or any(run.pending for run in slot.runs)
                    slot.clock.want(has_work, is_up=slot.claimed)

    async def _hold(self, node: NodeSlots) -> None:
        """Keep the node's CPUs reserved, until this is cancelled."""
        async with self._executor.reserved(node.info):
            assert node.exclusive
            node.exclusive.granted = True
            self._due.set()
            await asyncio.Future()

    def _start(self, slot: Slot, need: Need, pending: PendingJob | None) -> None:
        run = Run(need, pending)
        if not slot.runs:
            slot.silence = 0
        slot.runs.append(run)
        slot.worker = slot.worker or self._executor.worker(slot.node.info, slot.role, slot.index)
        if not pending:
            place = slot.node.info.id, slot.role, slot.index
            if place not in self._clocks:
                self._clocks[place] = DeviceTime(slot.node.info.machine.host, need.device.model)
                self._profile.devices.append(self._clocks[place])
            slot.clock = self._clocks[place]
        run.task = self._tasks.create_task(self._follow(slot, run))
        run.task.add_done_callback(lambda _: self._due.set())

    async def _follow(self, slot: Slot, run: Run) -> None:
        claims, reply = not run.pending, None
        times, lock = not claims and slot.role != "build", slot.gpu[0] if slot.gpu else CPU_LOCK
        here = slot.role == "cpu" and slot.node.info.machine.host == platform.node()
        try:
            async with self._pause() if here and not claims else nullcontext():
                if run.pending:
                    job = run.pending.make()
                else:
                    job = self._job("measure", given_gpu, _CLAIM_S, run.need.device)
                run.submitted, slot.silence = True, 0
                assert slot.worker
                async for message in slot.worker.stream(job, lock if times else None):
                    reply, run.started, slot.silence, slot.stalled = message, True, 0, False
        except WorkerLostError as error:
            return self._lose(slot, str(error))
        assert isinstance(reply, Reply)
        value = reply.unpickled()
        if claims and (isinstance(value, Crash) or (slot.role == "cuda" and not value)):
            return self._lose(slot, value.failure.message if value else "it sees no GPU")
        slot.runs.remove(run)
        if claims:
            slot.claimed, slot.gpu = True, value
            if slot.clock and slot.gpu:
                slot.clock.model = slot.gpu[1].model
            self._queues.changed()
        elif run.pending:
            slot.failures = 0
            self._queues.waiting[run.need].has_run(reply.seconds)
            self._profile.add(job.stage, reply.seconds)
            self._profile.events["jobs"] += 1
            if slot.clock:
                slot.clock.jobs += 1
                slot.clock.busy_s += reply.seconds
            self._answer(slot, run.pending, value)

    def _answer(self, slot: Slot, pending: PendingJob, value: Any) -> None:
        """A full disk or a missing package is one node's fault, so the job tries another."""
        limits = Status.TIMEOUT, Status.OUT_OF_MEMORY
        if isinstance(value, Crash) and value.failure.transient:
            pending.avoids.add(slot.node.info.id)
            elsewhere = self._has_elsewhere(pending) and len(pending.avoids) < _ATTEMPTS
            if elsewhere and value.failure.status not in limits:
                return self._requeue(pending)
        if not pending.value.done():
            pending.value.set_result(value)

    def _has_elsewhere(self, pending: PendingJob) -> bool:
        slots = self._queues.slots(pending.need)
        return any(s.is_healthy and s.node.info.id not in pending.avoids for s in slots)

    def _requeue(self, pending: PendingJob) -> None:
        self._profile.events["jobs_moved"] += 1
        self._queues.waiting[pending.need].add(pending)

    def _lose(self, slot: Slot, cause: str) -> None:
        self._last_loss = f"{slot.node.info.machine.host}: {cause}"
        runs = slot.vacate()
        slot.back_off()
        self._queues.changed()
        for run in runs:
            if pending := run.pending:
                pending.losses += run.started  # It may have been the cause.
                if pending.losses < _ATTEMPTS:
                    self._requeue(pending)
                else:
                    _fail(pending, f"lost its worker {_ATTEMPTS} times, last on {self._last_loss}")

    def _update_nodes(self, living: list[Node]) -> None:
        nodes, ids = self._queues.nodes, {info.id for info in living}
        for node in [node for id_, node in nodes.items() if id_ not in ids]:
            if any(slot.worker for slot in node.slots):  # Or else it has been given back.
                self._warn(f"node {node.info.machine.host} is gone; its work runs elsewhere")
            del nodes[node.info.id]
            node.end_exclusive()
            for slot in node.slots:
                self._lose(slot, "the node is gone")
                if slot.clock:
                    slot.clock.want(False)
        for info in living:
            if info.id not in nodes:
                nodes[info.id] = NodeSlots(info)
                self._queues.changed()

    def _tick(self, node: NodeSlots) -> None:
        if node.exclusive and not node.exclusive.granted:
            node.exclusive.waited += 1
        for slot in node.slots:
            slot.backoff_s, slot.silence = max(0, slot.backoff_s - 1), slot.silence + 1
            run = max(slot.runs, key=lambda run: run.started, default=None)
            is_idle = not run and not (slot is node.cpu and node.exclusive)
            if is_idle and self._settings.kind == "ray" and slot.worker and slot.silence > _IDLE_S:
                slot.vacate()
                self._queues.changed()
            if run and run.submitted and slot.silence > self._settings.silence:
                self._on_silence(slot, run)

    def _on_silence(self, slot: Slot, run: Run) -> None:
        host = slot.node.info.machine.host
        if run.started or slot.claimed:
            self._warn(f"node {host} is silent; its work runs elsewhere")
            return self._lose(slot, f"silent for {self._settings.silence:g} s")
        # Ray has no room for it there. It stays, and its end will show when there is.
        slot.stalled = True
        if all(other.stalled for other in self._queues.slots(run.need)):
            self._warn(_waiting(f"a node to {_purpose(run.need)}"))
            return
        for queued in slot.runs:
            if queued.pending:
                self._requeue(queued.pending)
                queued.pending = None

    def _watch_need(self, need: Need) -> None:
        """Once a second, for a need that may have nowhere to go."""
        queue = self._queues.waiting[need]
        slots = [slot for slot in self._queues.slots(need) if slot.is_healthy]
        for pending in queue:
            if pending.avoids and not self._has_elsewhere(pending):
                pending.avoids.clear()
        if slots:
            self._lacking[need] = 0
            if queue and all(slot.role == "cpu" and slot.node.is_denied for slot in slots):
                self._warn(_waiting(f"all CPUs of a node with {need.device.model}"))
        elif queue:
            self._lacking[need] += 1
            wait = f"{self._settings.wait:g} s (cluster.wait)"
            self._warn(f"no node can {_purpose(need)} now; waiting for one for up to {wait}")

    def _give_up(self, need: Need) -> None:
        waited = f"{self._settings.wait:g} s (cluster.wait)"
        for pending in list(queue := self._queues.waiting[need]):
            queue.remove(pending)
            _fail(pending, f"found no node to {_purpose(need)} in {waited}; {self._last_loss}")


def _waiting(what: str) -> str:
    return f"waiting for {what}: other jobs on the cluster hold what it takes"


def _purpose(need: Need) -> str:
    return f"{'time on' if need.tools is None else 'build for'} {need.device.model}"


def _fail(pending: PendingJob, what: str) -> None:
    failure = Failure(error_status(pending.stage), f"{pending.stage} {what}", transient=True)
    if not pending.value.done():
        pending.value.set_result(Crash(failure))
