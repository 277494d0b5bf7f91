"""Which CUDA toolkit and driver an export needs."""

import re
from collections.abc import Mapping

# NVRTC's cubins, and Triton's for recent GPUs, are CUDA 13's, which no earlier driver loads.
LEAST_CUDA, LEAST_DRIVER = (13, 0), 580


def cuda_for_cubins(files: Mapping[str, bytes]) -> tuple[int, int]:
    """The earliest toolkit that builds the cubins again. nvcc refuses PTX of a later one."""
    needs = [LEAST_CUDA]
    for path, content in files.items():
        is_source = path.endswith(".ptx") and f"{path.removesuffix('.ptx')}.cu" not in files
        if is_source and (version := re.search(rb"^\.version (\d+)\.(\d+)", content, re.M)):
            needs.append((int(version[1]) + 4, int(version[2])))  # PTX 9.x came with CUDA 13.x.
    return max(needs)
