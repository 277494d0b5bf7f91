"""The launch of an SDDMM by entry, and its parameters."""

import math
from collections.abc import Callable

import numpy as np

from orchestrator.kernels.common.program import Program
from orchestrator.kernels.common.simd import vector_lanes
from orchestrator.kernels.common.space import Choice, Space, ceil_div, power_of_two
from orchestrator.kernels.masked_matmul.compressed import Planned, Sizes, add_launch, blocks_for
from orchestrator.kernels.masked_matmul.tvm_csr_cuda_kernel import piece_of
from orchestrator.kernels.masked_matmul.tvm_sampled_kernel import (
    LOOK_AHEAD,
    sampled_on_cpu,
    sampled_on_gpu,
)
from orchestrator.masks.entries import by_entry
from orchestrator.masks.mask import Mask
from orchestrator.util.devices import Device

_CACHED_BYTES = 2**21  # A larger I is prefetched.


def space(sizes: Sizes, device: Device) -> Space:
    if device.kind == "cuda":
        return Space({"batch": (1, 2, 4, 8), "entry_lanes": (2, 4, 8, 16, 32)})
    return Space({"prefetches": (0, 1)})


def plan(mask: Mask, sizes: Sizes, device: Device, given: Choice) -> Planned:
    entries = by_entry(mask)
    rows, columns = entries.entry_rows(), entries.columns
    if sizes.layouts > 1:
        columns = columns + rows // sizes.m * (sizes.n * (not sizes.shared_i))
        rows = rows % sizes.m if sizes.shared_w else rows
    padding = 0, 2 * LOOK_AHEAD
    tables = {"entry_rows": np.pad(rows, padding), "columns": np.pad(columns, padding)}
    return Planned(tables, {"entries": len(columns)})


def add_call(
    program: Program, sizes: Sizes, device: Device, numbers: Choice, given: Choice
) -> Choice:
    """Returns the parameters that it chose."""
    if not (count := numbers["entries"]):
        return {}
    kernel: Callable[..., None]
    if device.kind == "cuda":
        unit = math.gcd(sizes.k, piece_of(sizes.dtype))
        choice = {"batch": 4, "entry_lanes": min(8, power_of_two(sizes.k // unit))} | given
        lanes, batch = choice["entry_lanes"], choice["batch"]
        kernel, blocks = sampled_on_gpu, blocks_for(ceil_div(count, batch) * lanes)
        constants = {"unit": unit, "lanes": lanes, "batch": batch}
    else:
        choice = {"prefetches": int(4 * sizes.n * sizes.k > _CACHED_BYTES)} | given
        kernel, blocks = sampled_on_cpu, blocks_for(count)
        constants = {"lanes": vector_lanes(device), **choice}
    scalars: dict[str, float] = {"entries": count, "entry_blocks": blocks}
    scalars["w_stride"] = sizes.rows * sizes.k * (not sizes.shared_w)
    scalars["i_stride"] = sizes.layouts * sizes.n * sizes.k * (not sizes.shared_i)
    blocks *= sizes.repeats
    add_launch(program, kernel, sizes, blocks, scalars, None, False, k=sizes.k, **constants)
    return choice
