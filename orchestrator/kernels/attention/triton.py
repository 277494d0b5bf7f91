"""Chooses the attention kernel's parameters, and writes its launch."""

import math
import sys

from orchestrator.kernels.attention import writing
from orchestrator.kernels.attention.arguments import parameters
from orchestrator.kernels.attention.call import Variant
from orchestrator.kernels.common.program import Kernel, Written
from orchestrator.kernels.common.space import Params, Space, Value, power_of_two
from orchestrator.kernels.common.triton_recipe import Recipe, options_of, shared_limit, source_of
from orchestrator.kernels.common.tvm_recipe import Parameters, Pointer, Scalar
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning import balance
from orchestrator.planning.attention import JobShape
from orchestrator.planning.planners import Planner, Tiles
from orchestrator.planning.tiles import Tiler
from orchestrator.util.devices import Device

_UNUSED = "blocks", "long_jobs", "short_jobs", "together", "repeats", "l2_policy"
_LARGEST_HEAD = 256
_SIDES = 16, 32, 64, 128
# Rows, keys and warps.
_SHORT = {(128, 64, 8), (128, 64, 4), (64, 128, 4), (64, 64, 4), (64, 32, 4)}
_SHORT |= {(32, 32, 2), (16, 32, 1), (16, 16, 1)}


def unsupported(problem: Problem) -> str | None:
    if problem.sizes["k"] > _LARGEST_HEAD:
        return f"Triton's attention takes heads of up to {_LARGEST_HEAD} values"
    return None


def space(problem: Problem, device: Device, planner: Planner) -> Space:
    def allows(config: dict[str, int]) -> bool:
        registers = _accumulators(head_dim, config)
        return 16 <= registers <= 192 and _fits(problem.dtype, head_dim, device, config)

    head_dim = problem.sizes["k"]
    tallest = max(16, power_of_two(problem.sizes["m"]))
    axes = {
        "tile_rows": [rows for rows in _SIDES if rows <= tallest],
        "tile_cols": _SIDES,
        "num_warps": (1, 2, 4, 8),
        "num_stages": (1, 2, 3, 4),
    }
    return Space(axes, allows)


def shortlist(problem: Problem, device: Device, planner: Planner) -> list[Params]:
    return [
        config
        for config in space(problem, device, planner)
        if (config["tile_rows"], config["tile_cols"], config["num_warps"]) in _SHORT
        and config["num_stages"] == (2 if config["tile_cols"] == 128 else 3)
    ]


def write(problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
    return writing.write(sys.modules[__name__], problem, device, planner, params)


def suggest(problem: Problem, device: Device, planner: Tiles, tiler: Tiler) -> Params:
    """The constants here and in `variant` were fitted on an H100."""
    bm, bn, _ = tiler.work.block

    def cost(rows: int) -> float:
        """A step loads its keys whatever the rows, which costs as much as 32 of them do."""
        height, _ = planner.shape(tiler.work, rows, bn)
        blocks = sum(int(tiler.groups(at, height)[2].sum()) for at in range(problem.layouts))
        return blocks * -(-min(height * bm, problem.sizes["m"]) // rows) * (rows + 32)

    return {"tile_rows": min((64, 32, 16), key=cost)}


def variant(dtype: str, head_dim: int, run: int, device: Device, params: Params) -> Variant:
    given = {name: int(value) for name, value in params.items()}
    rows, wide = given.get("tile_rows", 64), dtype == "float32" or head_dim > 128
    choice = {
        "tile_rows": rows,
        "tile_cols": 64 if rows >= 64 and not wide else 32,
        "num_warps": min(8, rows // (8 if wide else 16)),
        "num_stages": 3,
    } | given
    least = given.get("num_stages", 1)
    while choice["num_stages"] > least and not _fits(dtype, head_dim, device, choice):
        choice["num_stages"] -= 1
    types = {name: kind for name, kind in parameters(dtype).items() if not name.startswith(_UNUSED)}
    del types["group"]
    dims: dict[str, Value] = {"DIM": head_dim, "PADDED_DIM": _padded(head_dim)}
    tile = {
        "RUN": run,
        "ROWS": rows,
        "STEP": choice["tile_cols"],
        "ALIGN": alignment(dtype, head_dim),
    }
    own = {name: types[name] for name in ("O", "partial", "splits", "scale_log2")}
    resident = shared_limit(device.arch) // _shared_bytes(dtype, head_dim, choice)
    options = options_of(choice)
    if device.kind == "cuda" and dtype != "float32" and _accumulators(head_dim, choice) <= 64:
        options["maxnreg"] = 128  # A few more would cost a multiprocessor one program in four.
    return Variant(
        dict(choice),
        JobShape(rows, choice["tile_cols"], run),
        _kernel("attention", types, dims | tile, dict(choice), options),
        order=balance.for_queue,
        longest_span=2**32 * alignment(dtype, head_dim),
        slots=device.units * max(1, min(resident, 16 // choice["num_warps"])),
        combine=_kernel("combine", own, dims, {}, {}),
    )


def alignment(dtype: str, head_dim: int) -> int:
    """Every stride is a multiple of so many elements."""
    return math.gcd(head_dim, 16 // ITEM_BYTES[dtype])


def _kernel(
    name: str,
    types: Parameters,
    constants: dict[str, Value],
    params: Params,
    options: dict[str, int],
) -> Kernel:
    scalars = {n: kind.launch_type for n, kind in types.items() if isinstance(kind, Scalar)}
    recipe = Recipe(
        name,
        (1, 1, 1),
        {own: kind.element for own, kind in types.items() if isinstance(kind, Pointer)},
        dict.fromkeys(scalars, 1),
        constants,
        options,
        types=scalars,
        at_each_call=tuple(scalars),
    )
    return Kernel(source_of("attention/triton"), params, {}, recipe)


def _padded(head_dim: int) -> int:
    return max(16, power_of_two(head_dim))


def _accumulators(head_dim: int, config: dict[str, int]) -> int:
    """The scores and outputs that one thread holds."""
    values = config["tile_rows"] * (config["tile_cols"] + _padded(head_dim))
    return values // (32 * config["num_warps"])


def _shared_bytes(dtype: str, head_dim: int, config: dict[str, int]) -> int:
    lines = config["tile_rows"] + 2 * config["num_stages"] * config["tile_cols"]
    return lines * _padded(head_dim) * ITEM_BYTES[dtype]


def _fits(dtype: str, head_dim: int, device: Device, config: dict[str, int]) -> bool:
    return _shared_bytes(dtype, head_dim, config) <= shared_limit(device.arch)
