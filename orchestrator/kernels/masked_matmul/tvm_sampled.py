"""The launch of an SDDMM by entry, and its parameters."""

import math

import numpy as np

from orchestrator.kernels.common.simd import vector_lanes
from orchestrator.kernels.common.space import Choice, Space, ceil_div, power_of_two
from orchestrator.kernels.masked_matmul.compressed import Launches, Planned, Sizes, blocks_for
from orchestrator.kernels.masked_matmul.tvm_csr_cuda_kernel import piece_of
from orchestrator.kernels.masked_matmul.tvm_entries_kernel import CACHED_BYTES, LOOK_AHEAD
from orchestrator.kernels.masked_matmul.tvm_sampled_kernel import sampled_on_cpu, sampled_on_gpu
from orchestrator.masks.entries import by_entry
from orchestrator.masks.mask import Mask
from orchestrator.util.devices import Device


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


def add_call(launches: Launches, numbers: Choice, given: Choice) -> Choice:
    """Returns the parameters that it chose."""
    sizes, k = launches.sizes, launches.sizes.k
    if not (count := numbers["entries"]):
        return {}
    launches.scalars |= {"entries": count, "w_stride": sizes.rows * k * (not sizes.shared_w)}
    launches.scalars["i_stride"] = sizes.layouts * sizes.n * k * (not sizes.shared_i)
    if launches.on_gpu:
        unit = math.gcd(k, piece_of(sizes.dtype))
        choice = {"batch": 4, "entry_lanes": min(8, power_of_two(k // unit))} | given
        lanes, batch = choice["entry_lanes"], choice["batch"]
        launches.scalars["entry_blocks"] = blocks = blocks_for(ceil_div(count, batch) * lanes)
        launches.add(
            sampled_on_gpu, sizes.repeats * blocks, k=k, unit=unit, lanes=lanes, batch=batch
        )
        return choice
    prefetches = given.get("prefetches", int(4 * sizes.n * k > CACHED_BYTES))
    launches.scalars["entry_blocks"] = blocks = blocks_for(count)
    lanes = vector_lanes(launches.device)
    launches.add(sampled_on_cpu, sizes.repeats * blocks, k=k, lanes=lanes, prefetches=prefetches)
    return {"prefetches": prefetches}
