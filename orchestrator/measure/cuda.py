"""Memory and timer of an NVIDIA GPU."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from orchestrator.backends.base import Call
from orchestrator.devices import Device
from orchestrator.errors import StageError, Status
from orchestrator.measure.bench import Bench, Sample
from orchestrator.measure.clocks import Clocks
from orchestrator.measure.records import MeasureSettings
from orchestrator.ops.base import Array, DType, Shape

_FIRST_HOLD_CYCLES = 2**18
_LONGEST_HOLD_CYCLES = 2**24
_WARM_UP_STEP_S = 0.02
_LONGEST_WARM_UP_S = 2.0


class CudaBench(Bench):
    def __init__(self, device: Device, settings: MeasureSettings) -> None:
        try:
            properties = torch.cuda.get_device_properties(0)
            torch.cuda.empty_cache()
            self._flush = torch.empty(2 * properties.L2_cache_size, dtype=torch.int8, device="cuda")
        except (RuntimeError, AssertionError) as error:  # The latter: torch without CUDA.
            message = f"cannot open the GPU: {error}"
            raise StageError(Status.RUNTIME_ERROR, message, transient=True) from error
        if properties.name != device.model:
            message = f"the point is for {device.model}, but Ray gave it {properties.name}"
            raise StageError(Status.RUNTIME_ERROR, message, transient=True)
        torch.set_float32_matmul_precision("highest")  # float32 means float32, not TF32.
        self._cold = settings.l2 == "cold"
        self._random = torch.Generator("cuda").manual_seed(settings.seed)
        self._clocks = Clocks(f"GPU-{properties.uuid}")
        self._hold_cycles = _FIRST_HOLD_CYCLES
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._overhead_us = 0.0

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info()[0])

    def full(self, size: int, value: float, dtype: DType) -> Array:
        return torch.full((size,), value, dtype=getattr(torch, dtype), device="cuda")

    def normal(self, shape: Shape, dtype: DType) -> Array:
        return torch.randn(shape, generator=self._random, device="cuda").to(getattr(torch, dtype))

    def upload(self, array: NDArray[Any]) -> Array:
        return torch.tensor(array, device="cuda")

    def float64(self, array: Array) -> Array:
        return array.to(torch.float64, copy=True)

    def run(self, call: Call) -> None:
        call()
        torch.cuda.synchronize()

    def warm_up(self, calls: Sequence[Call]) -> None:
        """Work as the samples will, until the clock stands still."""
        deadline = time.monotonic() + _LONGEST_WARM_UP_S
        while not self._clocks.settled() and time.monotonic() < deadline:
            step_end = time.monotonic() + _WARM_UP_STEP_S
            while time.monotonic() < step_end:
                for call in calls:
                    self._between_events(call)
        self._overhead_us = statistics.median(
            self._between_events(lambda: None).time_us for _ in range(31)
        )

    def sample(self, call: Call) -> Sample:
        raw = self._between_events(call)
        return Sample(raw.time_us - self._overhead_us, raw.valid and not self._clocks.throttled())

    def _between_events(self, call: Call) -> Sample:
        if self._cold:
            self._flush.zero_()
        else:
            call()
        # The GPU spins while the host queues the call, so it never waits for a launch.
        torch.cuda._sleep(self._hold_cycles)
        self._start.record()
        call()
        self._end.record()
        hidden = not self._start.query()
        self._end.synchronize()
        if not hidden:
            self._hold_cycles = min(2 * self._hold_cycles, _LONGEST_HOLD_CYCLES)
        return Sample(self._start.elapsed_time(self._end) * 1e3, hidden)
