"""Evidence that other work has kept this process's threads off their CPUs, from Linux's /proc."""

import contextlib
import os
import statistics
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# Both are shares of the time that a turn's calls would take undisturbed.
_WAKING = 0.02  # A thread waits a little whenever it is woken, even on an idle machine.
_MOST_LOST = 0.05
_TICK_S = 1 / os.sysconf("SC_CLK_TCK")


class Thread(NamedTuple):
    """What Linux has counted for one thread."""

    cpu: int  # The last one that it ran on.
    ran_s: float
    waited_s: float  # Ready to run, in a CPU's run queue.


class Counters(NamedTuple):
    """One reading of all counters."""

    threads: dict[int, Thread]
    stolen_s: dict[int, float]  # By CPU: the time that the hypervisor gave to other machines.


def counters() -> Counters:
    lines = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    cpus = (words for words in lines if words[0].startswith("cpu") and words[0] != "cpu")
    return Counters(_threads(), {int(words[0][3:]): int(words[8]) * _TICK_S for words in cpus})


def others_running() -> bool:
    """Whether any thread of this process is, beside the calling one."""
    own = threading.get_native_id()
    return any(status[0] == "R" for task, status in _tasks() if int(task.name) != own)


def disturbance(
    before: Counters, after: Counters, calls_s: Sequence[float], median_s: float
) -> str:
    """Why the median of the calls between two readings can't be trusted, or "" if it can.

    A stall that a few long calls account for leaves the median as it is, and doesn't count.
    """
    undisturbed = sum(min(call, median_s) for call in calls_s)
    waited, cpus = 0.0, set()
    for id_, thread in after.threads.items():
        earlier = before.threads.get(id_, Thread(0, 0, 0))
        waited += max(0, thread.waited_s - earlier.waited_s - _WAKING * undisturbed)
        if thread.ran_s - earlier.ran_s > _WAKING * undisturbed:
            cpus.add(thread.cpu)
    steals = [after.stolen_s.get(cpu, 0) - before.stolen_s.get(cpu, 0) for cpu in cpus]
    stolen = statistics.fmean(steals or [0])
    if waited + stolen - (sum(calls_s) - undisturbed) <= _MOST_LOST * undisturbed:
        return ""
    return "the threads waited for a CPU" if waited >= stolen else "the hypervisor took CPU time"


def _threads() -> dict[int, Thread]:
    threads = {}
    for task, status in _tasks():
        with contextlib.suppress(OSError):  # The thread has ended.
            ran_ns = waited_ns = 0
            with contextlib.suppress(FileNotFoundError):  # Not every kernel keeps these.
                ran_ns, waited_ns = map(int, (task / "schedstat").read_text().split()[:2])
            threads[int(task.name)] = Thread(int(status[36]), ran_ns / 1e9, waited_ns / 1e9)
    return threads


def _tasks() -> Iterator[tuple[Path, list[str]]]:
    """Each thread's folder, and the fields of its `stat` from the state on."""
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has ended.
            yield task, (task / "stat").read_text().rpartition(")")[2].split()
