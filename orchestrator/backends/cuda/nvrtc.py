"""Compiles CUDA C++ to a cubin with NVRTC, which needs neither a GPU nor a toolkit.

cuda.core's `Program` gives either the cubin or the PTX of a compilation, and a build keeps both.
"""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cuda import pathfinder
from cuda.bindings import nvrtc

from orchestrator.backends.cuda import ptxas
from orchestrator.kernels.common import hopper
from orchestrator.runtime.build import Build, Launch, Manifest
from orchestrator.util.errors import StageError, Status

# No fast math: it would flush denormals. Generated code leaves variables unused (177, 550).
# Where there is a driver, NVRTC has a cache, and a hit in it comes without ptxas's report.
FLAGS = ("--std=c++17", "--ptxas-options=-v", "--diag-suppress=177,550", "--no-cache")
# NVRTC lists no dependencies. Beside copies of a user's files it gets only CUDA's own headers,
# which are installed apart from it and state their versions in these files.
_VERSION_FILES = "cuda_runtime_api.h", "cuda/std/__cccl/version.h"


def toolchain() -> dict[str, str]:
    _, major, minor = nvrtc.nvrtcVersion()
    return {"nvrtc": f"{major}.{minor}", "nvrtc_flags": " ".join(FLAGS), **_header_versions()}


def compile_cuda(source: str, arch: str, flags: Sequence[str] = (), kernel: str = "") -> Build:
    """With a `kernel` as C++ names it, the build has a launch that has only its mangled name."""
    options = [f"--gpu-architecture={hopper.target(arch, source)}", *FLAGS, *flags]
    options += [f"-I{path}" for path in _headers()]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        if kernel:
            nvrtc.nvrtcAddNameExpression(program, kernel.encode())
        (result,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if result != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            cause = next((line for line in log.splitlines() if "error" in line), result.name)
            raise StageError(Status.COMPILE_ERROR, f"NVRTC: {cause.strip()}", log)
        mangled = nvrtc.nvrtcGetLoweredName(program, kernel.encode())[1].decode() if kernel else ""
        files = {
            "kernel.cu": source.encode(),
            "kernel.ptx": _read(program, "PTX").rstrip(b"\0"),
            "kernel.cubin": _read(program, "CUBIN"),
            "compiler.log": log.encode(),
        }
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    launches = (Launch(mangled, ()),) if kernel else ()
    # That takes as long as a small kernel's build, of which a user's search has hundreds.
    if not kernel and (sass := ptxas.inspected(files["kernel.cubin"], "nvdisasm", "-c")):
        files["kernel.sass"] = sass
    return Build(Manifest("kernel.cubin", launches, ptxas.resources(log)), files)


def _headers() -> list[str]:
    paths = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    if None in paths:
        message = "CUDA's headers were not found: install kernelsweep[cuda]"
        raise StageError(Status.COMPILE_ERROR, message, transient=True)
    # For crt/mma.h, where only the runtime's wheel is installed beside a toolkit.
    toolkit = pathfinder.find_nvidia_header_directory("nvcc")
    return [str(path) for path in (*paths, toolkit) if path]


@functools.cache
def _header_versions() -> dict[str, str]:
    paths = (Path(folder, name) for folder in reversed(_headers()) for name in _VERSION_FILES)
    text = b"".join(path.read_bytes() for path in paths if path.is_file()).decode(errors="replace")
    return dict(re.findall(r"#\s*define (CUDART_VERSION|CCCL_VERSION)\s+(\d+)", text))


def _read(program: Any, what: str) -> bytes:
    _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
    buffer = bytearray(size)
    getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return bytes(buffer)
