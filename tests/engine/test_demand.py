import asyncio
import dataclasses

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.engine.demand import LEAST_WORK_S, PointCounts, demands
from orchestrator.engine.executor import Demand
from orchestrator.engine.job_queue import Need, PendingJob
from orchestrator.engine.nodes import Node
from orchestrator.engine.slots import JobQueues, NodeSlots
from orchestrator.util.devices import Machine
from tests import support

CPU = support.cpu()
GPU = dataclasses.replace(CPU, kind="cuda", model="A")


def lacking(need, gpus, queued, job_s, points):
    """On one node, after one job."""
    queues = JobQueues(None, None)
    machine = Machine("host", 1, CPU, dict.fromkeys(map(str, range(gpus)), GPU), ())
    queues.nodes["n"] = NodeSlots(Node("n", 1, machine))

    async def fill():
        for _ in range(queued):
            queues.waiting[need].add(PendingJob(need, "", None, ""))

    asyncio.run(fill())
    queues.waiting[need].has_run(job_s)
    return demands(queues, points)


@given(st.integers(0, 20), st.integers(0, 9), st.floats(0, 1e3), st.integers(0, 10**5))
def test_a_cluster_grows_in_steps_and_only_by_what_the_work_is_worth(gpus, queued, job_s, waiting):
    found = lacking(Need(GPU), gpus, queued, job_s, {GPU: PointCounts(1, 0, waiting)})
    more = sum(demand.slots for demand in found)
    assert more <= max(gpus, 8)
    if not queued:
        assert not found
    elif not gpus:
        assert more >= 1
    elif more:
        assert (gpus + more) * LEAST_WORK_S <= (queued + waiting) * job_s * 1.001


def test_a_long_sweep_asks_for_what_its_jobs_wait_for():
    points = {GPU: PointCounts(1, 0, 10**5)}
    assert lacking(Need(GPU), 16, 1, 0.5, points) == [Demand(16, GPU)]
    assert lacking(Need(GPU, ()), 16, 1, 0.5, points) == [Demand(8, None)]


def test_a_job_may_be_for_a_device_that_no_point_has():
    """A busy CPU is timed again on fewer threads."""
    one_thread = dataclasses.replace(CPU, units=1)
    assert lacking(Need(one_thread), 0, 1, 0.5, {GPU: PointCounts(1, 0, 9)}) == []
