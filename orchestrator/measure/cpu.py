"""Memory and timer of a CPU."""

import statistics
import time
from collections.abc import Sequence

import numpy as np

from orchestrator.measure import contention
from orchestrator.measure.bench import Bench, Sample
from orchestrator.measure.records import MeasureSettings
from orchestrator.ops.base import Array, Shape
from orchestrator.runtime.hosts import CpuHost
from orchestrator.runtime.launcher import Call, Restoring
from orchestrator.util import memory
from orchestrator.util.devices import Device, numpy_blas
from orchestrator.util.errors import StageError, Status

_WARM_UP_S = 0.05
_LEAD_IN_S = 0.004
_TURN_S = 0.008
_LONGEST_SPIN_S = 0.5


def environment(threads: int) -> dict[str, str]:
    """What a measuring process must start with, so that all runnables get the same threads."""
    pools = ("OMP", "OPENBLAS", "MKL", "BLIS", "TVM")
    return {f"{pool}_NUM_THREADS": str(threads) for pool in pools} | {
        # TVM would pin its threads to the machine's first cores, which may not be ours.
        "TVM_BIND_THREADS": "0",
        # These pools spin for a millisecond or more, far longer than the gap between two calls.
        # Their defaults would stall each change of turns for 0.1 s.
        "TVM_THREAD_POOL_SPIN_COUNT": "4000",  # System calls, which take up to 1 µs each.
        "OPENBLAS_THREAD_TIMEOUT": "22",  # As a power of two, in cycles.
        "KMP_BLOCKTIME": "2",  # MKL's, in milliseconds.
        "CUDA_VISIBLE_DEVICES": "",
    }


class CpuBench(Bench):
    """Times by the clock, with the threads that its process was started with."""

    host, timer = CpuHost(), "clock"

    def __init__(self, device: Device, settings: MeasureSettings) -> None:
        for pool in numpy_blas():
            if pool["num_threads"] != device.units:
                message = (
                    f"NumPy's BLAS runs {pool['num_threads']} threads and the kernel would run "
                    f"{device.units}: set measure.threads={pool['num_threads']}"
                )
                raise StageError(Status.RUNTIME_ERROR, message, transient=True)
        self._random = np.random.default_rng(settings.seed)

    def free_bytes(self) -> int:
        return memory.available()

    def normal(self, shape: Shape, dtype: str) -> Array:
        array = self.host.empty(shape, dtype)
        array[...] = self._random.standard_normal(shape, dtype=np.float32)
        return array

    def float64(self, array: Array) -> Array:
        return array.astype(np.float64)

    def run(self, call: Call) -> None:
        call()

    def warm_up(self, calls: Sequence[Call]) -> None:
        for call in calls:
            _wait_for_idle_threads()
            _repeat(call, _WARM_UP_S)

    def rounds(self, calls: Sequence[Call]) -> list[list[Sample]]:
        return [[_turn(call) for call in calls]]


def _turn(call: Call) -> Sample:
    """The median call of one turn. Calls in a row aren't independent, but turns nearly are."""
    _wait_for_idle_threads()
    before = contention.counters()  # After the lead-in, reading them would let threads fall asleep.
    lead_in = _repeat(call, _LEAD_IN_S)  # Wakes the runnable's threads and refills the caches.
    timed = _repeat(call, _TURN_S)
    after, median = contention.counters(), statistics.median(timed)
    return Sample(median * 1e6, contention.disturbance(before, after, lead_in + timed, median))


def _repeat(call: Call, seconds: float) -> list[float]:
    """The duration of each call, calling until the time is up."""
    clock, durations = time.perf_counter, []
    call, restore = (call.call, call.restore) if isinstance(call, Restoring) else (call, None)
    end = (now := clock()) + seconds
    while now < end:
        if restore:
            restore()
        start = clock()
        call()
        durations.append((now := clock()) - start)
    return durations


def _wait_for_idle_threads() -> None:
    """Thread pools spin for a while after their work, which would slow the next runnable.

    This sleeps on purpose. A hypervisor then places the virtual CPUs anew, so the samples show
    how much their placement matters. Busy waiting gives narrow intervals that don't reproduce.
    """
    deadline = time.monotonic() + _LONGEST_SPIN_S
    while contention.others_running() and time.monotonic() < deadline:
        time.sleep(0.001)
