"""The launches of a product with compressed rows of W, and their parameters."""

import math

import numpy as np

from orchestrator.kernels.common.program import Program
from orchestrator.kernels.common.simd import registers, vector_lanes
from orchestrator.kernels.common.space import Choice, Space, ceil_div, power_of_two
from orchestrator.kernels.common.vectors import TileShape
from orchestrator.kernels.masked_matmul import compressed
from orchestrator.kernels.masked_matmul import tvm_csr_cpu_kernel as on_cpu
from orchestrator.kernels.masked_matmul import tvm_csr_cuda_kernel as on_gpu
from orchestrator.kernels.masked_matmul.compressed import Planned, Sizes, add_launch, blocks_for
from orchestrator.kernels.masked_matmul.tvm_entries_kernel import gather_values
from orchestrator.masks.entries import EntryMask, by_entry
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import ITEM_BYTES
from orchestrator.planning import csr
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError, Status

_PANEL_TOKENS = 64
_SLAB_BYTES = 24 * 2**10, 256 * 2**10  # Most of the smallest L1 caches, and half of such an L2.
_CACHED_BYTES = 2**21  # A larger panel is prefetched.
_RESIDENT_THREADS = 1024  # Of a multiprocessor.
_LEAST_PIECE = 64  # Entries. Up to here, a long row costs less than the launch that adds pieces.


def space(sizes: Sizes, device: Device) -> Space:
    if device.kind == "cuda":
        return Space({"batch": (2, 4, 8), "entry_lanes": (1, 2, 4, 8, 16, 32)})
    strips = [count for count in (2, 4, 6, 8, 12) if count <= registers(device) - 4]
    return Space({"reg_strips": strips, "slab_kib": (16, 24, 40, 256, 1024)})


def plan(mask: Mask, sizes: Sizes, device: Device, given: Choice) -> Planned:
    entries, order = by_entry(mask), None
    count = len(entries.columns)
    if device.kind == "cuda":
        workers = device.units * _RESIDENT_THREADS // 16
        rows = csr.cut_rows(entries, max(_LEAST_PIECE, count * sizes.repeats // (2 * workers)))
        tables, numbers = {"jobs": csr.by_length(rows, 8)}, {}
    else:
        strips = given.get("reg_strips") or min(8, _PANEL_TOKENS // vector_lanes(device))
        line = 4 * strips * vector_lanes(device)
        slabs = [given["slab_kib"] * 2**10] if "slab_kib" in given else _SLAB_BYTES
        slab = csr.slab_for(entries, tuple(size // line for size in slabs))
        shared = count // (4 * device.units) if device.units > 1 else count
        rows = csr.cut_rows(entries, max(shared, sizes.k // 16, 32 * _LEAST_PIECE))
        tables, order = csr.in_segments(entries, rows, slab, device.units)
        numbers = {"reg_strips": strips, "threads": device.units}
        numbers["prefetches"] = int(slab * line > _CACHED_BYTES)
    tables |= _of_entries(entries, sizes, order) | {"sums": rows.sums}
    numbers |= {"entries": count, "gathers": int("sources" in tables)}
    numbers |= {"cut_rows": len(rows.sums), "pieces": rows.pieces}
    return Planned(tables, numbers)


def _of_entries(
    entries: EntryMask, sizes: Sizes, order: csr.Numbers | None
) -> dict[str, np.ndarray]:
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
    return tables | {"columns": np.pad(columns, (0, on_cpu.LOOK_AHEAD))}


def add_call(
    program: Program, sizes: Sizes, device: Device, numbers: Choice, given: Choice
) -> Choice:
    """Returns the parameters that it chose."""
    count, pieces = numbers["entries"], numbers["pieces"]
    scalars = sizes.of_output | {"pieces": pieces, "values_stride": count * (sizes.copies > 1)}
    if numbers["gathers"]:
        compressed.reserve_values(program, sizes, count)
        stride = count if sizes.by_entry else sizes.rows * sizes.k
        own = {"count": count * sizes.copies, "entries": count, "w_stride": stride}
        blocks, is_gpu = blocks_for(count * sizes.copies), device.kind == "cuda"
        add_launch(program, gather_values, sizes, blocks, own, None, sizes.static_w, on_gpu=is_gpu)
    compressed.reserve_partials(program, sizes, pieces)
    stack, matrices = (1, 1) if sizes.shared_i else (sizes.layouts, sizes.layouts * sizes.repeats)
    lanes = _piece(sizes) if device.kind == "cuda" else vector_lanes(device)
    size = ceil_div(sizes.n, lanes) * lanes * sizes.k
    buffers = {} if numbers["gathers"] else {"values": "W"}
    if sizes.transposed_i and device.kind == "cuda":
        buffers["panels"] = "I"
    else:
        program.reserve("panels", matrices * size, ITEM_BYTES[sizes.dtype], [])
    scalars |= {"panels_stride": stack * size * (not sizes.shared_i), "k": sizes.k}
    scalars |= {"stack": stack, "depth": stack * sizes.k, "repeats": sizes.repeats}
    add = _add_on_gpu if device.kind == "cuda" else _add_on_cpu
    choice = add(program, sizes, device, numbers | given, matrices, scalars, buffers)
    compressed.add_sums(program, sizes, device, numbers["cut_rows"], pieces)
    return choice


def _piece(sizes: Sizes) -> int:
    """The tokens of a GPU's lane. Only our own copy of I is padded to 16 bytes."""
    return math.gcd(on_gpu.piece_of(sizes.dtype), sizes.n * sizes.transposed_i)


def _add_on_cpu(
    program: Program,
    sizes: Sizes,
    device: Device,
    numbers: Choice,
    matrices: int,
    scalars: dict[str, float],
    buffers: dict[str, str],
) -> Choice:
    tile = TileShape(1, numbers["reg_strips"], vector_lanes(device))
    if numbers["entries"]:
        chunks = matrices * ceil_div(sizes.k, on_cpu.CHUNK)
        add_launch(
            program,
            on_cpu.to_panels,
            sizes,
            chunks,
            scalars,
            tile=tile,
            is_transposed=sizes.transposed_i,
        )
    how = {"tile": tile, "is_linear": sizes.is_linear, "prefetches": bool(numbers["prefetches"])}
    threads = numbers["threads"]
    add_launch(program, on_cpu.csr_product, sizes, threads, scalars, buffers, False, **how)
    return {name: numbers[name] for name in ("reg_strips", "slab_kib") if name in numbers}


def _add_on_gpu(
    program: Program,
    sizes: Sizes,
    device: Device,
    numbers: Choice,
    matrices: int,
    scalars: dict[str, float],
    buffers: dict[str, str],
) -> Choice:
    piece = _piece(sizes)
    across, unit = ceil_div(sizes.n, piece), math.gcd(sizes.k, piece)
    if matrices * sizes.k * across >= 2**31:
        message = f"on a GPU, plan=csr takes an I of fewer than {piece * 2**31:,} elements"
        raise StageError(Status.UNSUPPORTED, message)
    if numbers["entries"] and not sizes.transposed_i:
        runs = ceil_div(sizes.k // unit, on_gpu.NEIGHBOURS)
        threads = matrices * runs * across * on_gpu.NEIGHBOURS
        own = scalars | {"count": threads}
        add_launch(program, on_gpu.transpose, sizes, blocks_for(threads), own, unit=unit)
    jobs, batch = sizes.rows + numbers["pieces"], numbers.get("batch", 4)
    token_lanes = min(32, power_of_two(across))
    chunks = ceil_div(across, token_lanes)
    # Lanes share a row's entries while the device has room, or while loads would be narrow.
    room = device.units * _RESIDENT_THREADS // (jobs * token_lanes * chunks * sizes.repeats)
    useful = min(max(room, 8 // token_lanes), ceil_div(numbers["entries"], jobs * batch))
    entry_lanes = min(32 // token_lanes, numbers.get("entry_lanes") or power_of_two(max(1, useful)))
    job_blocks = blocks_for(jobs * token_lanes * entry_lanes)
    scalars = scalars | {"job_blocks": job_blocks, "chunks": chunks}
    scalars |= {"token_bits": token_lanes.bit_length() - 1}
    scalars |= {"entry_bits": entry_lanes.bit_length() - 1}
    blocks, how = (
        sizes.repeats * chunks * job_blocks,
        {"piece": piece, "is_linear": sizes.is_linear},
    )
    add_launch(
        program, on_gpu.csr_product, sizes, blocks, scalars, buffers, False, batch=batch, **how
    )
    return {"batch": batch, "entry_lanes": entry_lanes}
