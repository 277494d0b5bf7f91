import asyncio

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.engine.job_queue import JobQueue, Need, PendingJob
from tests import support

JOBS = st.lists(st.tuples(st.integers(0, 3), st.sampled_from("ab"), st.booleans()), max_size=12)


@given(JOBS, st.randoms(use_true_random=False))
def test_jobs_leave_by_affinity_rank_and_arrival_however_they_came_back(specs, random):
    async def made():
        need = Need(support.cpu())
        return [
            PendingJob(need, "", None, affinity, rank, avoids={"here"} if avoids else set())
            for rank, affinity, avoids in specs
        ]

    queue, jobs = JobQueue(), asyncio.run(made())
    for job in jobs:
        queue.add(job)
    for job in random.sample(jobs, len(jobs) // 2):
        queue.remove(job)
        queue.add(job)
    taken = []
    while job := queue.next_for("here", "b"):
        queue.remove(job)
        taken.append(job)
    in_order = sorted(jobs, key=lambda job: job.rank)
    assert taken == sorted((j for j in in_order if not j.avoids), key=lambda j: j.affinity != "b")
    assert list(queue) == [job for job in in_order if job.avoids]
