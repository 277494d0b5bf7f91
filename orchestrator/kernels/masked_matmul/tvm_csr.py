"""The launches of a product with compressed rows of W, and their parameters."""

import math

import numpy as np

from orchestrator.kernels.common.simd import registers, vector_lanes
from orchestrator.kernels.common.space import Choice, Space, ceil_div, power_of_two
from orchestrator.kernels.common.vectors import TileShape
from orchestrator.kernels.masked_matmul import tvm_csr_cpu_kernel as on_cpu
from orchestrator.kernels.masked_matmul import tvm_csr_cuda_kernel as on_gpu
from orchestrator.kernels.masked_matmul.compressed import Launches, Planned, Sizes, blocks_for
from orchestrator.kernels.masked_matmul.tvm_entries_kernel import (
    CACHED_BYTES,
    LOOK_AHEAD,
    gather_values,
)
from orchestrator.masks.entries import EntryMask, by_entry
from orchestrator.masks.mask import Mask
from orchestrator.planning import csr
from orchestrator.planning.planners import Tables
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError, Status

_PANEL_TOKENS = 64
_SLAB_BYTES = 32 * 2**10, 256 * 2**10  # The smallest L1 caches, and half of such an L2.
_RESIDENT_THREADS = 1024  # Of a multiprocessor.
_STRIDED_PIECE = 4  # Each of its tokens then takes a load.
# Up to so many entries, a long row costs less than the launch that adds its pieces.
_GPU_ROW, _USUAL_GPU_ROW, _CPU_ROW = 64, 512, 2048


def space(sizes: Sizes, device: Device) -> Space:
    if device.kind == "cuda":
        axes = {"batch": (2, 4, 8), "entry_lanes": (1, 2, 4, 8, 16, 32)}
        return Space(axes | ({"transpose": (0, 1)} if _may_skip_transposing(sizes) else {}))
    strips = [count for count in (2, 4, 6, 8, 12) if count <= registers(device) - 4]
    return Space({"reg_strips": strips, "slab_kib": (16, 32, 48, 256, 1024)})


def plan(mask: Mask, sizes: Sizes, device: Device, given: Choice) -> Planned:
    entries, order = by_entry(mask), None
    count = len(entries.columns)
    if device.kind == "cuda":
        usual = min(4 * count // sizes.rows, _USUAL_GPU_ROW)
        share = count * sizes.repeats // (device.units * _RESIDENT_THREADS // 8)
        rows = csr.cut_rows(entries, max(_GPU_ROW, usual, share))
        tables = {"jobs": csr.by_length(rows, 8)}
        numbers = {"longest": int((rows.ends - rows.starts).max())}
    else:
        strips = given.get("reg_strips") or min(8, _PANEL_TOKENS // vector_lanes(device))
        line = 4 * strips * vector_lanes(device)
        slabs = [given["slab_kib"] * 2**10] if "slab_kib" in given else _SLAB_BYTES
        slab = csr.slab_for(entries, tuple(size // line for size in slabs))
        share = count // (4 * device.units) if device.units > 1 else count
        rows = csr.cut_rows(entries, max(_CPU_ROW, share))
        tables, order = csr.in_segments(entries, rows, slab, device.units)
        numbers = {"reg_strips": strips, "threads": device.units}
        numbers["prefetches"] = int(slab * line > CACHED_BYTES)
    tables |= _of_entries(entries, sizes, order) | {"sums": rows.sums}
    numbers |= {"entries": count, "gathers": int("sources" in tables)}
    numbers |= {"cut_rows": len(rows.sums), "pieces": rows.pieces}
    return Planned(tables, numbers)


def _of_entries(entries: EntryMask, sizes: Sizes, order: csr.Numbers | None) -> Tables:
    """Each entry's line of the transposed I, and its place in W unless W has them in this order."""
    columns, tables = entries.columns, {}
    if not sizes.by_entry:
        rows = entries.entry_rows().astype(np.int64)
        sources = (rows % sizes.m if sizes.shared_w else rows) * sizes.k + columns
        tables["sources"] = sources if order is None else sources[order]
        if sizes.layouts > 1 and not sizes.shared_i:
            columns = (rows // sizes.m * sizes.k + columns).astype(np.int32)
    elif order is not None:
        tables["sources"] = order
    columns = columns if order is None else columns[order]
    return tables | {"columns": np.pad(columns, (0, LOOK_AHEAD))}


def add_call(launches: Launches, numbers: Choice, given: Choice) -> Choice:
    """Returns the parameters that it chose."""
    sizes, count = launches.sizes, numbers["entries"]
    launches.scalars |= {"entries": count, "values_stride": count * (sizes.copies > 1)}
    if numbers["gathers"]:
        launches.reserve("values", total := count * sizes.copies)
        w_stride = count if sizes.by_entry else sizes.rows * sizes.k
        launches.scalars |= {"count": total, "w_stride": w_stride}
        launches.add(gather_values, blocks_for(total), once=sizes.static_w, on_gpu=launches.on_gpu)
    else:
        launches.buffers["values"] = "W"
    launches.reserve_partials(numbers["pieces"])
    choice = (_add_on_gpu if launches.on_gpu else _add_on_cpu)(launches, numbers | given)
    launches.add_sums(numbers["cut_rows"])
    return choice


def _panels(launches: Launches, width: int) -> tuple[int, int]:
    """The matrices of I, and the elements of its copy, whose lines have this width."""
    sizes = launches.sizes
    stack, copies = (1, 1) if sizes.shared_i else (sizes.layouts, sizes.repeats)
    stride = stack * sizes.k * width
    launches.scalars |= {"stack": stack, "panels_stride": stride * (copies > 1)}
    return stack * copies, stride * copies


def _add_on_cpu(launches: Launches, numbers: Choice) -> Choice:
    sizes, tile = launches.sizes, TileShape(1, numbers["reg_strips"], vector_lanes(launches.device))
    matrices, size = _panels(launches, ceil_div(sizes.n, tile.lanes) * tile.lanes)
    launches.reserve("panels", size)
    if numbers["entries"]:
        chunks = matrices * ceil_div(sizes.k, on_cpu.CHUNK)
        launches.add(on_cpu.to_panels, chunks, tile=tile, is_transposed=sizes.transposed_i)
    blocks, ahead = numbers["threads"], numbers["prefetches"]
    launches.add(on_cpu.csr_product, blocks, tile=tile, is_linear=sizes.is_linear, prefetches=ahead)
    return {name: numbers[name] for name in ("reg_strips", "slab_kib") if name in numbers}


def _add_on_gpu(launches: Launches, numbers: Choice) -> Choice:
    sizes, entries, batch = launches.sizes, numbers["entries"], numbers.get("batch", 4)
    choice = {"batch": batch}
    if _may_skip_transposing(sizes):  # It pays only where most lines of I are read.
        choice["transpose"] = numbers.get("transpose", int(2 * entries > sizes.k))
    is_strided = not choice.get("transpose", 1)
    # Only our own copy of I is padded to 16 bytes.
    whole = math.gcd(on_gpu.piece_of(sizes.dtype), sizes.n * sizes.transposed_i)
    piece = _STRIDED_PIECE if is_strided else whole
    across = ceil_div(sizes.n, piece)
    matrices, size = _panels(launches, sizes.n if is_strided else across * piece)
    if size >= piece * 2**31:
        message = f"on a GPU, plan=csr takes an I of fewer than {piece * 2**31:,} elements"
        raise StageError(Status.UNSUPPORTED, message)
    if is_strided or sizes.transposed_i:
        launches.buffers["panels"] = "I"
    else:
        unit = math.gcd(sizes.k, piece)
        runs = ceil_div(sizes.k // unit, on_gpu.NEIGHBOURS)
        launches.scalars["count"] = threads = matrices * runs * across * on_gpu.NEIGHBOURS
        launches.reserve("panels", size)
        launches.add(on_gpu.transpose, blocks_for(threads), unit=unit)

    jobs, token_lanes = sizes.rows + numbers["pieces"], min(32, power_of_two(across))
    chunks = ceil_div(across, token_lanes)
    # Lanes share a row's entries while the device has room, or while loads would be narrow.
    resident = launches.device.units * _RESIDENT_THREADS
    room = resident // (jobs * token_lanes * chunks * sizes.repeats)
    longest, usual = ceil_div(numbers["longest"], batch), ceil_div(entries, jobs * batch)
    useful = max(1, min(room, longest), min(8 // token_lanes, usual))
    entry_lanes = min(32 // token_lanes, numbers.get("entry_lanes", power_of_two(useful)))
    job_blocks = blocks_for(jobs * token_lanes * entry_lanes)
    launches.scalars |= {"job_blocks": job_blocks, "token_bits": token_lanes.bit_length() - 1}
    launches.scalars |= {"chunks": chunks, "entry_bits": entry_lanes.bit_length() - 1}
    config = on_gpu.Config(batch, piece, is_strided, sizes.is_linear)
    launches.add(on_gpu.csr_product, sizes.repeats * chunks * job_blocks, c=config)
    return choice | {"entry_lanes": entry_lanes}


def _may_skip_transposing(sizes: Sizes) -> bool:
    return not sizes.transposed_i and (sizes.layouts == 1 or sizes.shared_i)
