"""What NVML says of a GPU's clock and processes. The GPU's settings stay as they are."""

import functools
from collections.abc import Sequence

import pynvml


class Gpu:
    """Virtual GPUs and MIG slices may not tell, and each answer is then zero."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid

    def clock(self) -> tuple[int, int]:
        """The multiprocessors' MHz, and the reasons why they are not higher."""
        try:
            mhz = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
            return mhz, pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
        except pynvml.NVMLError:
            return 0, 0

    def processes(self) -> int:
        """How many have a context on it, whether or not they use it."""
        try:
            computing = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
            return len(computing) + len(pynvml.nvmlDeviceGetGraphicsRunningProcesses(self._handle))
        except pynvml.NVMLError:
            return 0

    @functools.cached_property
    def _handle(self) -> object:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(self._uuid)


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
    """Tells when a GPU's clock has settled, and when it is throttled."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._readings: list[int] = []

    def settled(self) -> bool:
        """Take a reading during the warm-up. The last one is what samples are held to."""
        self._readings = [*self._readings[-_STEADY_READINGS:], self._gpu.clock()[0]]
        return is_steady(self._readings)

    def throttled(self) -> bool:
        return is_throttled(*self._gpu.clock(), self._readings[-1] if self._readings else 0)
