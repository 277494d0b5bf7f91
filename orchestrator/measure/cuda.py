"""Memory and timer of an NVIDIA GPU."""

import dataclasses
import math
import time
from collections.abc import Sequence

import torch

from orchestrator.measure.bench import Bench, Sample
from orchestrator.measure.nvml import Clocks, Gpu
from orchestrator.measure.preemption import Neighbours
from orchestrator.measure.records import MeasureSettings
from orchestrator.measure.trace import Activity, spans_between_markers
from orchestrator.ops.base import Array, Shape
from orchestrator.runtime.cuda_host import CudaHost
from orchestrator.runtime.launcher import Call, Restoring
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError, Status

_FIRST_HOLD_CYCLES = 2**18
_LONGEST_HOLD_CYCLES = 2**26  # Enough to queue a thousand launches.
_BATCH_S = 0.03
# They share one probe for other processes, which takes longer than a small kernel's sample.
_ROUNDS_BY_EVENTS = 3
# The profiler drops what seems to lie outside its window, and its two clocks differ a little.
_TRACE_MARGIN_S = 0.002
_LONGEST_WARM_UP_S = 2.0


class CudaBench(Bench):
    """Times by a trace of the GPU's kernels, or by events."""

    def __init__(self, device: Device, settings: MeasureSettings) -> None:
        try:
            properties = torch.cuda.get_device_properties(0)
            torch.cuda.empty_cache()
            self._flush = torch.empty(2 * properties.L2_cache_size, dtype=torch.int8, device="cuda")
        except (RuntimeError, AssertionError) as error:  # The latter: torch without CUDA.
            message = f"cannot open the GPU: {error}"
            raise StageError(Status.RUNTIME_ERROR, message, transient=True) from error
        if properties.name != device.model:
            message = f"the point is for {device.model}, but its worker has {properties.name}"
            raise StageError(Status.RUNTIME_ERROR, message, transient=True)
        torch.set_float32_matmul_precision("highest")  # float32 means float32, not TF32.
        torch.backends.cudnn.allow_tf32 = False
        self.host, self._cold = CudaHost(0), settings.l2 == "cold"
        self._random = torch.Generator("cuda").manual_seed(settings.seed)
        gpu = Gpu(f"GPU-{properties.uuid}")
        self._clocks, self._neighbours = Clocks(gpu), Neighbours(gpu, device.arch)
        self._was_shared = False  # When the neighbours were last probed.
        self._hold_cycles = _FIRST_HOLD_CYCLES
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self.timer = "trace" if settings.timer == "auto" else "events"

    def free_bytes(self) -> int:
        """With what torch keeps for reuse. Giving that back for each candidate is slow."""
        kept = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return int(torch.cuda.mem_get_info()[0] + kept)

    def normal(self, shape: Shape, dtype: str) -> Array:
        return torch.randn(shape, generator=self._random, device="cuda").to(getattr(torch, dtype))

    def float64(self, array: Array) -> Array:
        return array.to(torch.float64, copy=True)

    def run(self, call: Call) -> None:
        call()
        torch.cuda.synchronize()

    def warm_up(self, calls: Sequence[Call]) -> None:
        """Find out whether tracing works here, then work until the clock stands still."""
        if self.timer == "trace" and not self._can_trace(calls):
            self.timer = "events"
        deadline = time.monotonic() + _LONGEST_WARM_UP_S
        while not self._clocks.settled() and time.monotonic() < deadline:
            self._batch(calls)
        self._was_shared = self._neighbours.are_busy(0)

    def rounds(self, calls: Sequence[Call]) -> list[list[Sample]]:
        """Other processes are probed before and after the samples, for as long as those took."""
        if self.timer == "events":
            samples = self._batch(calls, _ROUNDS_BY_EVENTS)
        else:  # Times from events mustn't mix in.
            samples = self._traced(calls) or [Sample(0, "the trace lost records")] * len(calls)
        is_shared = self._neighbours.are_busy(sum(sample.time_us for sample in samples) / 1e6)
        if is_shared or self._was_shared:
            samples = [Sample(s.time_us, "another process ran kernels on the GPU") for s in samples]
        self._was_shared = is_shared
        return [samples[start : start + len(calls)] for start in range(0, len(samples), len(calls))]

    def _can_trace(self, calls: Sequence[Call]) -> bool:
        try:
            return any(self._traced(calls) for _ in range(3))
        except RuntimeError:  # No CUPTI. If a kernel raised it, the warm-up raises it again.
            return False

    def _traced(self, calls: Sequence[Call]) -> list[Sample] | None:
        """A batch, timed by the GPU's own timestamps of its kernels, through CUPTI."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            time.sleep(_TRACE_MARGIN_S)
            samples = self._batch(calls)
            time.sleep(_TRACE_MARGIN_S)
        activities = (
            Activity(event.time_range.start, event.time_range.end, event.name)
            for event in profile.events()
            if event.device_type == torch.autograd.DeviceType.CUDA
        )
        spans = spans_between_markers(activities, marker="spin_kernel")
        if len(spans) != len(samples):
            return None
        return [dataclasses.replace(s, time_us=us) for s, us in zip(samples, spans, strict=True)]

    def _batch(self, calls: Sequence[Call], most_rounds: float = math.inf) -> list[Sample]:
        """Whole rounds for a short while, timed by events."""
        samples: list[Sample] = []
        end = time.monotonic() + _BATCH_S
        while not samples or (time.monotonic() < end and len(samples) < most_rounds * len(calls)):
            samples += [self._once(call) for call in calls]
        return samples

    def _once(self, call: Call) -> Sample:
        if not self._cold:
            call()
        if isinstance(call, Restoring):
            call.restore()
        if self._cold:
            self._flush.zero_()
        # The GPU spins while the host queues the call, so it never waits for a launch. This
        # spin and the short one after the call also mark the call in a trace.
        torch.cuda._sleep(self._hold_cycles)
        self._start.record()
        call()
        self._end.record()
        hidden = not self._start.query()
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        if not hidden:
            self._hold_cycles = min(2 * self._hold_cycles, _LONGEST_HOLD_CYCLES)
        disturbance = "the GPU was throttled" if self._clocks.throttled() else ""
        return Sample(self._start.elapsed_time(self._end) * 1e3, disturbance, exposed=not hidden)
