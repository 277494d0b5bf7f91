"""Samples that other work has changed: how they are told, and what becomes of them."""

import contextlib
import itertools
import os
import subprocess
import sys
import time

import pytest

from orchestrator.measure import contention, harness, nvml, sampling
from orchestrator.measure.bench import Sample
from orchestrator.measure.contention import Counters, Thread
from orchestrator.measure.records import Timing, Untimed
from orchestrator.measure.sampling import time_in_turns
from tests import support

NEIGHBOUR = """
import select, sys, torch
a = torch.randn(4096, 4096, device="cuda")
(a @ a).sum().item()
print(flush=True)
sys.stdin.readline()
(a @ a).sum().item()
print(flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    for _ in range(20):
        a @ a
    torch.cuda.synchronize()
"""


@pytest.mark.parametrize(
    ("calls_ms", "waits_ms", "stolen_ms", "cause"),
    [
        ([1] * 12, [0.05] * 64, 0, ""),  # Waking many threads is no contention.
        ([1] * 8 + [4], [3, 0], 0, ""),  # One stalled call leaves the median as it is.
        ([1] * 4 + [11], [0, 0], 10, ""),
        ([4, 4, 4], [6, 6], 0, "waited"),  # Every call was stalled alike.
        ([2, 2, 6, 6, 2], [7, 7], 0, "waited"),  # And some were stalled for longer.
        ([100, 100], [30], 0, "waited"),
        ([100, 100], [0, 0], 30, "hypervisor"),
    ],
)
def test_lost_time_counts_unless_a_few_long_calls_account_for_it(
    calls_ms, waits_ms, stolen_ms, cause
):
    before = Counters({n: Thread(0, 5, 7) for n in range(len(waits_ms))}, {0: 3, 1: 3})
    threads = {n: Thread(0, 6, 7 + ms / 1e3) for n, ms in enumerate(waits_ms)}
    after = Counters(threads, {0: 3 + stolen_ms / 1e3, 1: 9})  # No thread ran on the second CPU.
    calls = [ms / 1e3 for ms in calls_ms]
    found = support.DISTURBANCE(before, after, calls, sorted(calls)[len(calls) // 2])
    assert (cause in found, bool(found)) == (True, bool(cause))


class Replay:
    """A bench whose second call is disturbed as `busy` says for each round."""

    timer = "replay"

    def __init__(self, busy):
        self._busy = busy

    def warm_up(self, calls):
        pass

    def rounds(self, calls):
        time.sleep(0.001)
        return [[Sample(1), Sample(99, "it was busy") if next(self._busy) else Sample(2)]]


def test_disturbed_samples_are_replaced_even_past_the_time_allowed():
    busy = itertools.chain([True] * 30, itertools.cycle([False, True]))
    first, second = time_in_turns(Replay(busy), [print, print], support.QUICK)
    assert (first.dropped, set(first.samples_us), set(second.samples_us)) == (0, {1}, {2})
    assert (second.dropped >= 30, len(second.samples_us) >= 3) == (True, True)


def test_a_device_that_stays_busy_gives_nobody_a_time(monkeypatch):
    monkeypatch.setattr(sampling, "_PATIENCE_S", 0)
    busy = itertools.chain([False], itertools.repeat(True))  # A stray clean one is not enough.
    found = time_in_turns(Replay(busy), [print, print], support.QUICK)
    assert found == [Untimed("it was busy in 7 of 8 samples")] * 2


@contextlib.contextmanager
def running(code):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="no scheduler statistics")
def test_a_busy_loop_on_the_same_cpu_is_noticed(monkeypatch):
    monkeypatch.setattr(contention, "disturbance", support.DISTURBANCE)
    cpus = os.sched_getaffinity(0)

    def call():
        end = time.thread_time() + 0.03
        while time.thread_time() < end:
            pass

    os.sched_setaffinity(0, [min(cpus)])
    try:
        with running("print(flush=True)\nwhile True: pass"):
            ((sample,),) = harness.open_bench(support.cpu(), support.QUICK).rounds([call])
    finally:
        os.sched_setaffinity(0, cpus)
    assert sample.disturbance == "the threads waited for a CPU"


@pytest.mark.gpu
def test_another_process_on_the_gpu_counts_only_while_it_runs_kernels(monkeypatch):
    monkeypatch.setattr(nvml.Gpu, "processes", support.GPU_PROCESSES)
    problem, device = support.problem(dtype="float16"), support.gpu()
    entry = support.library(problem, device)

    def outcomes():
        settings = (support.QUICK.model_copy(update={"timer": t}) for t in ("auto", "events"))
        return [support.outcomes(problem, device, entry, settings=s)[0] for s in settings]

    with running(NEIGHBOUR) as neighbour:
        assert [type(found) for found in outcomes()] == [Timing, Timing]
        neighbour.stdin.write(b"\n")
        neighbour.stdout.readline()
        for found in outcomes():
            assert found.cause.startswith("another process ran kernels on the GPU")
            assert found.rel_error > 0
