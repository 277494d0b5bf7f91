"""Tells when a GPU's clock has settled, and when it is throttled."""

from collections.abc import Sequence

from orchestrator.measure.nvml import Gpu

_STEADY_READINGS = 4
_STEADY_WITHIN = 0.01
_THROTTLED_BELOW = 0.9
# NVML's reasons for a low clock: hardware slowdown, both thermal slowdowns, the power brake.
# A software power cap is a busy GPU's normal state, and counts only through the clock itself.
_SLOWDOWNS = 0x08 | 0x20 | 0x40 | 0x80


def is_steady(readings_mhz: Sequence[int]) -> bool:
    last = readings_mhz[-_STEADY_READINGS:]
    return len(last) == _STEADY_READINGS and max(last) - min(last) <= _STEADY_WITHIN * max(last)


def is_throttled(mhz: int, reasons: int, settled_mhz: int) -> bool:
    return bool(reasons & _SLOWDOWNS) or mhz < _THROTTLED_BELOW * settled_mhz


class Clocks:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._readings: list[int] = []

    def settled(self) -> bool:
        """Take a reading during the warm-up. The last one is what samples are held to."""
        self._readings = [*self._readings[-_STEADY_READINGS:], self._gpu.clock()[0]]
        return is_steady(self._readings)

    def throttled(self) -> bool:
        return is_throttled(*self._gpu.clock(), self._readings[-1] if self._readings else 0)
