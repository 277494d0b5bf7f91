"""What NVML says of a GPU. It only reads: the GPU's settings stay as they are."""

import functools


class Gpu:
    """Virtual GPUs and MIG slices may not tell, and each answer is then zero."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid

    def clock(self) -> tuple[int, int]:
        """The multiprocessors' MHz, and the reasons why they are not higher."""
        import pynvml

        try:
            mhz = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
            return mhz, pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
        except pynvml.NVMLError:
            return 0, 0

    def processes(self) -> int:
        """How many have a context on it, whether or not they use it."""
        import pynvml

        try:
            computing = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
            return len(computing) + len(pynvml.nvmlDeviceGetGraphicsRunningProcesses(self._handle))
        except pynvml.NVMLError:
            return 0

    @functools.cached_property
    def _handle(self) -> object:
        import pynvml

        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
