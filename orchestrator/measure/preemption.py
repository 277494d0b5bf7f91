"""Evidence that another process runs kernels on this GPU.

A GPU runs one process at a time, and gives a time slice only to a process that has work. So a
kernel that does nothing but read the GPU's clock sees a gap for each slice that others get.
"""

import functools
import time

import torch

from orchestrator.measure.nvml import Gpu
from orchestrator.runtime.build import Build, Launch, Manifest
from orchestrator.runtime.launcher import Call, bound_call

_PROBE = """
extern "C" __global__ void probe(long long* times) {
  const long long duration = times[0], shortest_gap = 20000;
  long long start, last, now, lost = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  for (last = start; last - start < duration; last = now) {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (now - last > shortest_gap) lost += now - last;
  }
  times[0] = last - start;
  times[1] = lost;
}
"""
_PROBE_S = 0.005, 0.5  # It outlasts a time slice, and stays clear of a display's watchdog.
_MOST_LOST = 0.05
_CENSUS_S = 0.1  # A process takes longer than this to open a GPU.


class Neighbours:
    """The other processes on a GPU. Where NVML shows none, nothing is launched."""

    def __init__(self, gpu: Gpu, arch: str) -> None:
        self._gpu, self._arch = gpu, arch
        self._alone, self._next_census = False, 0.0

    def are_busy(self, seconds: float) -> bool:
        """Whether they take a notable share of the GPU's next seconds."""
        if time.monotonic() > self._next_census:
            self._alone = self._gpu.processes() == 1
            self._next_census = time.monotonic() + _CENSUS_S
        if self._alone:
            return False
        times, probe = _probe(self._arch)
        times[0] = int(1e9 * min(max(seconds, _PROBE_S[0]), _PROBE_S[1]))
        probe()
        elapsed, lost = times.tolist()
        return bool(lost > _MOST_LOST * elapsed)


@functools.cache
def _probe(arch: str) -> tuple[torch.Tensor, Call]:
    from orchestrator.backends.cuda.nvrtc import compile_cuda

    times = torch.zeros(2, dtype=torch.int64, device="cuda")
    manifest = Manifest("kernel.cubin", (Launch("probe", ("times",), (1, 1, 1), (1, 1, 1)),))
    build = Build(manifest, compile_cuda(_PROBE, arch).files)
    return times, bound_call("cubin", build, "cuda", {"times": times})
