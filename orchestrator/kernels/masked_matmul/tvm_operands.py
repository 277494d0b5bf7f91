"""The copies of an operand that come before a product."""

import math
from typing import NamedTuple

import numpy as np

from orchestrator.kernels.common.program import Program
from orchestrator.kernels.common.tvm_templates import render
from orchestrator.masks.base import Indices
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning import copies
from orchestrator.planning.bands import Bands
from orchestrator.planning.boxes import BoxArray
from orchestrator.util.devices import Device

_ROWS = {"W": "m", "I": "n"}  # Each operand's axis of rows.


class _Strided(NamedTuple):
    buffer: str
    matrices: int
    pitch: int  # From one row to the next.


def readable(
    program: Program,
    problem: Problem,
    device: Device,
    name: str,
    mask: Mask | None,
    in_pieces: bool,
) -> _Strided:
    """What a kernel reads: the operand itself, or a copy that is masked and padded."""
    *stack, rows, k = problem.op.input_shapes()[name]
    if not mask and not (in_pieces and k % copies.ROW_ALIGNMENT):
        return _Strided(name, math.prod(stack), k)
    layouts = mask.heads if mask else 1
    count, whole = max(math.prod(stack), layouts), np.array([[[0, 0, 0], [layouts, rows, k]]])
    (buffer,) = add_slices(program, problem, device, name, mask, whole, layouts, count)
    return _Strided(buffer, count, copies.padded(k))


def packed(
    program: Program, problem: Problem, device: Device, bands: Bands, pieces: Indices
) -> tuple[dict[str, str], dict[str, object]]:
    """Add the steps before a product in bands. Returns its buffers, and its template's values."""
    on_gpu, dtype = device.kind == "cuda", problem.dtype
    masks = {"W": bands.mask_to_apply(problem), "I": problem.op.input_masks(problem).get("I")}
    w, i = (readable(program, problem, device, *entry, on_gpu) for entry in masks.items())
    m, n, k = (problem.sizes[axis] for axis in "mnk")
    count = problem.repeats if w.matrices > problem.layouts else 1
    size = count * len(pieces) * bands.band * bands.grain
    values: dict[str, object] = {"m": m, "n": n, "k": k, "dtype": dtype}
    values |= {"band": bands.band, "grain": bands.grain, "piece_count": len(pieces)}
    values |= {"copies": count, "layout_count": problem.layouts}
    tables = {"pieces": pieces, "lines": bands.lines, "layouts": bands.layouts}
    source = render(
        f"pack_{device.kind}",
        **values,
        name="pack_W",
        operands={"source": (w.matrices * m * w.pitch, dtype), "target": (size, dtype)},
        tables=tables,
        matrices=w.matrices,
        pitch=w.pitch,
    )
    program.reserve("W_packed", size, ITEM_BYTES[dtype], [])
    args, once = {"source": w.buffer, "target": "W_packed"}, "W" in problem.op.static_operands
    program.add("pack_W", source, tables=tables, args=args, once=once)
    sizes = {"W": size, "I": i.matrices * n * i.pitch, "O": math.prod(problem.op.output_shape())}
    values |= {"name": problem.op.name, "i_count": i.matrices, "i_pitch": i.pitch}
    values["operands"] = {name: (size, dtype) for name, size in sizes.items()}
    return {"W": "W_packed", "I": i.buffer}, values


def add_slices(
    program: Program,
    problem: Problem,
    device: Device,
    operand: str,
    mask: Mask | None,
    spans: BoxArray,
    layouts: int,
    matrices: int,
) -> list[str]:
    """Add the step that copies and masks spans of an operand. Returns each copy's buffer."""
    shape, name = problem.op.input_shapes()[operand], f"slice_{operand}"
    slices = copies.slices(spans, matrices // layouts)
    tables = slices.tables | (copies.bitmaps(mask) if mask else {})
    source = render(
        "slice",
        name=name,
        on_gpu=device.kind == "cuda",
        operands={
            "source": (math.prod(shape), problem.dtype),
            "target": (slices.size, problem.dtype),
        },
        tables=tables,
        dtype=problem.dtype,
        repeats=matrices // layouts,
        layout_count=layouts,
        matrices=math.prod(shape[:-2]),
        lines=shape[-2],
        k=shape[-1],
        side=problem.block[_ROWS[operand]],
        bk=problem.block["k"],
    )
    target = f"{operand}_slices"
    views = program.reserve(target, slices.size, ITEM_BYTES[problem.dtype], slices.parts)
    once = operand in problem.op.static_operands
    program.add(name, source, tables=tables, args={"source": operand, "target": target}, once=once)
    return views
