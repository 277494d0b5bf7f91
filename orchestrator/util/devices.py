"""Describes this machine's devices, without importing torch, TVM or Ray."""

import contextlib
import ctypes
import math
import os
import platform
import uuid
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Literal

import numpy as np
import threadpoolctl

from orchestrator.util import memory

DeviceKind = Literal["cpu", "cuda", "rocm"]

# Levels of the x86-64 ABI, widest first. Unlike a model name, flags stay true in a VM.
_V2 = {"sse4_2", "popcnt", "ssse3"}
_V3 = _V2 | {"avx2", "fma", "bmi1", "bmi2", "f16c", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_X86_LEVELS = {"x86-64-v4": _V4, "x86-64-v3": _V3, "x86-64-v2": _V2}
_MOST_BLAS_THREADS = 64  # The limit of the OpenBLAS in NumPy's wheels.
_GPU_EXTRA = ("torch", "cuda-bindings", "cuda-pathfinder", "nvidia-ml-py")
_PEERS: tuple[str, ...] = "flash-attn-4", "nvidia-cudnn-frontend", "nvidia-cutlass-dsl"
_PEERS += "nvidia-cusparse", "nvidia-cusparselt-cu13"


@dataclass(frozen=True)
class Device:
    """A model of device with its software. Times from equal records can be compared."""

    kind: DeviceKind
    model: str
    arch: str  # The compiler's target, such as x86-64-v3 or sm_90.
    units: int  # Threads on a CPU, multiprocessors on a GPU.
    versions: dict[str, str]

    def __hash__(self) -> int:
        return hash((self.model, self.units))

    @property
    def capability(self) -> int:
        """Of an NVIDIA GPU."""
        return int(self.arch.removeprefix("sm_"))

    def has(self, distribution: str) -> bool:
        return self.versions.get(distribution, "absent") != "absent"


@dataclass(frozen=True)
class Machine:
    """The devices and tools of one host."""

    host: str
    cpus: int  # Logical CPUs that this process may use.
    cpu: Device
    gpus: dict[str, Device]  # By UUID.
    missing: tuple[str, ...]  # Packages to install before the GPUs can be used.
    memory: dict[str, int] = field(default_factory=dict)  # Bytes, by a device's model.
    tools: dict[str, str] = field(default_factory=dict)  # Versions of what back ends build with.


def probe(gpus: bool = True) -> Machine:
    found = visible_gpus() if gpus else {}
    missing = [name for name in _GPU_EXTRA if version(name) == "absent"]
    if version("torch").endswith("+cpu"):
        missing.append("a CUDA build of torch")
    cpu = _cpu()
    sizes = {cpu.model: memory.total()} | {gpu.model: size for gpu, size in found.values()}
    models = {identity: gpu for identity, (gpu, _) in found.items()}
    return Machine(platform.node(), usable_cpus(), cpu, models, tuple(missing), sizes)


def absent(arch: str, versions: dict[str, str]) -> Device:
    """A GPU that is only built for. The heuristics take it to be an H100 or an MI210."""
    if arch.startswith("gfx"):
        return Device("rocm", f"AMD {arch}", arch, 104, versions)
    return Device("cuda", f"NVIDIA {arch}", arch, 132, versions)


def version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "absent"


def _versions(*distributions: str) -> dict[str, str]:
    everywhere = ("apache-tvm", "apache-tvm-ffi", "torch", "triton")
    return {name: version(name) for name in (*everywhere, *distributions)}


def _installed(*distributions: str) -> dict[str, str]:
    return {name: own for name in distributions if (own := version(name)) != "absent"}


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0))
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No such cgroup version, or no quota.
            quota, period = (int(word) for f in files for word in (root / f).read_text().split())
            if quota > 0:
                cpus = min(cpus, max(1, math.floor(quota / period)))
    return cpus


def _physical_cores() -> int:
    cpus = os.sched_getaffinity(0)
    path = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    try:
        return len({Path(path.format(cpu)).read_text() for cpu in cpus})
    except OSError:
        return len(cpus)


def _cpu() -> Device:
    first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    info = {name.strip(): value.strip() for name, _, value in pairs}
    if platform.machine() == "x86_64":
        flags = set(info["flags"].split())
        arch = next((name for name, needs in _X86_LEVELS.items() if needs <= flags), "x86-64")
        # Hypervisors give many generations one name, so the numbers are part of the model.
        model = f"{info['model name']} (family {info['cpu family']}, model {info['model']})"
    else:
        arch = platform.machine()
        model = f"{arch} (implementer {info.get('CPU implementer')}, part {info.get('CPU part')})"
    threads = min(usable_cpus(), _physical_cores(), _MOST_BLAS_THREADS)
    blas = [
        " ".join(str(pool.get(name)) for name in ("internal_api", "version", "architecture"))
        for pool in numpy_blas()
    ]
    versions = _versions("scipy") | {"numpy": np.__version__, "blas": ", ".join(sorted(blas))}
    return Device("cpu", model, arch, threads, versions | _installed("mkl"))


def runs_code_for(arch: str) -> bool:
    """Whether this CPU has all of that target's instructions."""
    own, levels = _cpu().arch, [*_X86_LEVELS, "x86-64"]
    return arch in levels[levels.index(own) :] if own in levels else arch == own


def numpy_blas() -> list[dict[str, object]]:
    """threadpoolctl's account of the BLAS that NumPy calls. SciPy and MKL bring others."""
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    own = [pool for pool in pools if "numpy.libs" in pool["filepath"]]
    return own or [pool for pool in pools if "scipy.libs" not in pool["filepath"]]


def visible_gpus() -> dict[str, tuple[Device, int]]:
    """By UUID, each with its bytes of memory."""
    # Through ctypes, so that an install without the gpu extra can still say what it lacks.
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {}
    count = ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return {}
    versions = _versions("nvidia-cublas", "nvidia-cuda-nvrtc") | {"driver": _driver(cuda)}
    versions |= _installed(*_PEERS)
    return dict(_gpu(cuda, ordinal, versions) for ordinal in range(count.value))


def is_gpu_exclusive() -> bool:
    """Whether the first GPU's compute mode admits only one process. Asking makes no context."""
    mode, compute_mode = ctypes.c_int(), 20
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return any(
        (cuda.cuInit(0), cuda.cuDeviceGetAttribute(ctypes.byref(mode), compute_mode, 0), mode)
    )


def _gpu(
    cuda: ctypes.CDLL, ordinal: int, versions: dict[str, str]
) -> tuple[str, tuple[Device, int]]:
    handle = ctypes.c_int()
    cuda.cuDeviceGet(ctypes.byref(handle), ordinal)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        cuda.cuDeviceGetAttribute(ctypes.byref(value), number, handle)
        return value.value

    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    cuda.cuDeviceGetName(name, len(name), handle)
    cuda.cuDeviceGetUuid_v2(identity, handle)
    multiprocessors, major, minor = attribute(16), attribute(75), attribute(76)
    device = Device("cuda", name.value.decode(), f"sm_{major}{minor}", multiprocessors, versions)
    prefix = "MIG" if " MIG " in device.model else "GPU"
    size = ctypes.c_size_t()
    cuda.cuDeviceTotalMem_v2(ctypes.byref(size), handle)
    return f"{prefix}-{uuid.UUID(bytes=identity.raw)}", (device, size.value)


def _driver(cuda: ctypes.CDLL) -> str:
    api, release = ctypes.c_int(), ctypes.create_string_buffer(80)
    cuda.cuDriverGetVersion(ctypes.byref(api))
    with contextlib.suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(release, len(release))
            nvml.nvmlShutdown()
    return f"{release.value.decode()} (CUDA {api.value // 1000}.{api.value % 1000 // 10})"
