"""What the product kernel reads: an operand itself, or a copy that is masked or reordered.

Where tiles skip blocks of K, a copy with K as its slow axis lets them read whole cache lines.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from orchestrator.kernels.common.program import Program
from orchestrator.kernels.common.triton_recipe import Recipe, power_of_two, source_of
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning import copies
from orchestrator.planning.base import Tables
from orchestrator.planning.tiles import Tiling

_COPIED_AT_ONCE = 4096


@dataclass(frozen=True)
class Operand:
    buffer: str
    strides: dict[str, int]  # Its matrices, and the distances between them, rows and ks.
    tables: Tables = field(default_factory=dict)  # For the product kernel.


def weight(program: Program, problem: Problem, tiling: Tiling, pad: int, rows: int) -> Operand:
    """Tiles of the same rows share a panel, where a copy is needed or costs nothing."""
    mask = copies.mask_to_apply(problem, tiling, "W")
    if not (tiling.work.skips_k and (mask or "W" in problem.op.static_operands)):
        return _whole(program, problem, "W", mask, transpose=False)
    keys = tiling.layouts.astype(np.int64) * problem.grid("m") + tiling.rows[:, 0]
    _, firsts, panels = np.unique(keys, return_index=True, return_inverse=True)
    lanes = copies.padded(tiling.height * pad, rows)
    count = 1 if len(problem.op.input_shapes()["W"]) == 2 else problem.repeats
    shape = {"PANELS": len(firsts), "LANES": lanes, "HEIGHT": tiling.height, "PAD": pad}
    members = {"members": tiling.rows[firsts], "owners": tiling.layouts[firsts]}
    packed = _copy(program, problem, "W", mask, count, shape | {"ROW": 1, "STEP": lanes}, members)
    return Operand(packed.buffer, packed.strides, {"panels": panels.astype(np.int32)})


def input_(program: Program, problem: Problem, tiling: Tiling, transpose: bool) -> Operand:
    mask = copies.mask_to_apply(problem, tiling, "I")
    return _whole(program, problem, "I", mask, transpose and tiling.work.skips_k)


def _whole(
    program: Program, problem: Problem, name: str, mask: Mask | None, transpose: bool
) -> Operand:
    *stack, lines, k = problem.op.input_shapes()[name]
    count = max(math.prod(stack), mask.heads if mask else 1)
    order = {"ROW": 1, "STEP": lines} if transpose else {"ROW": k, "STEP": 1}
    if not mask and not transpose:
        return Operand(name, order | {"COUNT": count, "SIZE": lines * k})
    return _copy(program, problem, name, mask, count, order | {"PANELS": 1, "LANES": lines}, {})


def _copy(
    program: Program,
    problem: Problem,
    name: str,
    mask: Mask | None,
    count: int,
    shape: dict[str, int],
    tables: Tables,
) -> Operand:
    """Add the step that makes `count` matrices of the given shape."""
    *stack, lines, k = problem.op.input_shapes()[name]
    tables = tables | (copies.bitmaps(mask) if mask else {})
    cols = min(64, power_of_two(k))
    rows = min(_COPIED_AT_ONCE // cols, power_of_two(shape["LANES"]))
    recipe = Recipe(
        "copy",
        (count * shape["PANELS"] * -(-shape["LANES"] // rows) * -(-k // cols), 1, 1),
        {"source": problem.dtype, "target": problem.dtype, **dict.fromkeys(tables, "int32")},
        constants={
            **shape,
            "SOURCES": math.prod(stack),
            "LAYOUTS": problem.layouts,
            "OWN_LAYOUTS": mask.heads if mask else 1,
            "LINES": lines,
            "K": k,
            "SIDE": problem.block["m" if name == "W" else "n"],
            "BK": problem.block["k"],
            "ROWS": rows,
            "COLS": cols,
        },
    )
    target, size = f"{name}_copy", shape["PANELS"] * shape["LANES"] * k
    program.reserve(target, count * size, ITEM_BYTES[problem.dtype], [])
    args, once = {"source": name, "target": target}, name in problem.op.static_operands
    program.add(
        f"copy_{name}", source_of("masked_matmul/triton_copy"), None, tables, args, once, recipe
    )
    return Operand(
        target, {"COUNT": count, "SIZE": size, "ROW": shape["ROW"], "STEP": shape["STEP"]}
    )
