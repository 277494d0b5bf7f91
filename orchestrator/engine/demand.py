"""How many more devices and builders a sweep's remaining work is worth."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.engine.executor import Demand
from orchestrator.engine.slots import JobQueues
from orchestrator.util.devices import Device

# A new node takes minutes to start, so each slot should have at least so much to do.
LEAST_WORK_S = 120
_FIRST_STEP = 8  # A cluster grows by at most so many slots at a time, or else it doubles.


class PointCounts(NamedTuple):
    """Of the points for one device that the cache didn't have."""

    done: int
    under_way: int
    waiting: int


def demands(queues: JobQueues, points: Mapping[Device, PointCounts]) -> list[Demand]:
    """The points that wait are taken to cost what the finished ones did."""
    found = []
    for need, queue in queues.waiting.items():
        # No point is for a CPU with fewer threads, on which a busy one's kernels are timed again.
        done, under_way, waiting = points.get(need.device, PointCounts(0, 0, 0))
        work_s = len(queue) * queue.job_s
        work_s += waiting * queue.total_s / (done + under_way) if done else 0
        have = len(queues.slots(need))
        # Without any slot, one is needed however little there is to do.
        wanted = max(bool(queue), min(math.floor(work_s / LEAST_WORK_S), len(queue) + waiting))
        # Slots that wait for another stage are not what the sweep lacks.
        if queue and (more := min(wanted - have, max(have, _FIRST_STEP))) > 0:
            found.append(Demand(more, need.device if need.tools is None else None))
    return found
