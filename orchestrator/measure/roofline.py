"""The most that a device does: a large plain copy, and the dense library's large product."""

import functools
import importlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.measure.buffers import require_memory
from orchestrator.measure.harness import open_bench, record
from orchestrator.measure.records import Measurement, MeasureSettings, Timing
from orchestrator.measure.sampling import time_in_turns
from orchestrator.ops.base import ITEM_BYTES, DType
from orchestrator.util.devices import Device

# Whatever patience a sweep has, so that all its points and all sweeps share one roofline.
_SETTINGS = MeasureSettings(precision=0.02, max_time=0.5)
_COPIED_BYTES = 2**28


@dataclass(frozen=True)
class Roofline:
    """A device's measured peaks of arithmetic and of memory traffic."""

    tflops: float
    gbps: float

    @classmethod
    def of(cls, device: Device, copy: Timing, product: Timing) -> "Roofline":
        """Noise only ever adds time, so the fastest samples count."""
        flops, moved = 2 * _side(device) ** 3, 2 * _COPIED_BYTES
        return cls(flops / min(product.samples_us) / 1e6, moved / min(copy.samples_us) / 1e3)

    def least_us(self, flops: float, bytes_moved: float) -> float:
        return max(flops / self.tflops / 1e6, bytes_moved / self.gbps / 1e3)


def measure(device: Device, dtype: DType) -> Measurement:
    """Its outcomes are the copy and the product."""
    started, bench, side = time.perf_counter(), open_bench(device, _SETTINGS), _side(device)
    require_memory(bench, "the roofline", 2 * _COPIED_BYTES + 12 * side**2)
    source, target = (bench.full(_COPIED_BYTES // ITEM_BYTES[dtype], 1, dtype) for _ in range(2))
    a, b, out = (bench.normal((side, side), dtype) for _ in range(3))
    with ThreadPoolExecutor(device.units) as threads:
        if device.kind == "cpu":
            copy = functools.partial(_copy_in_parts, threads.map, device.units, target, source)
            product = functools.partial(np.matmul, a, b, out=out)
        else:
            copy = functools.partial(target.copy_, source)
            product = functools.partial(importlib.import_module("torch").matmul, a, b, out=out)
        timings = [time_in_turns(bench, [call], _SETTINGS)[0] for call in (copy, product)]
    return record(timings, started)


def _copy_in_parts(spread: Callable[..., Any], parts: int, target: Any, source: Any) -> None:
    list(spread(np.copyto, np.array_split(target, parts), np.array_split(source, parts)))


def _side(device: Device) -> int:
    """Large enough for the library's full speed, and small enough for a few dozen calls."""
    if device.kind == "cpu":
        return 1024 if device.units <= 4 else 2048 if device.units <= 16 else 4096
    return 4096
