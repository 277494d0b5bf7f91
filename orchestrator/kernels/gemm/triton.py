"""Chooses the dense product's kernel and parameters, and writes its launch."""

from orchestrator.kernels.common.program import Written, one_kernel
from orchestrator.kernels.common.space import Choice, Params, Space, Value, power_of_two
from orchestrator.kernels.common.triton_recipe import Recipe, options_of, shared_limit, source_of
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.ops.gemm import Matmul
from orchestrator.planning.planners import Planner
from orchestrator.util.devices import Device

# A tile's rows and columns, and its warps. Larger tiles come first.
_TILES = {(128, 256): 8, (256, 128): 8, (128, 128): 4, (64, 128): 4, (64, 64): 4, (32, 32): 2}
_GROUP = 8
_DEEP = 2048  # From this K on, the largest tiles and the copy engine pay for their start.


def space(problem: Problem, device: Device, planner: Planner) -> Space:
    def allows(config: Choice) -> bool:
        each = config["tile_rows"] * config["tile_cols"] // (32 * config["num_warps"])
        return 8 <= each <= _most_accumulators(problem) and _fits(problem, device, config)

    def sides(axis: str, most: int) -> list[int]:
        most = min(most, max(32, power_of_two(problem.sizes[axis])))
        return [side for side in (32, 64, 128, 256) if side <= most]

    axes = {
        "tile_rows": sides("m", 256),
        "tile_cols": sides("n", 256),
        "tile_depth": sides("k", 128),
        "bulk": (0, 1) if _can_bulk(problem, device) else (0,),
        "num_warps": (2, 4, 8),
        "num_stages": (2, 3, 4, 5),
    }
    return Space(axes, allows)


def shortlist(problem: Problem, device: Device, planner: Planner) -> list[Params]:
    depth = _choose(problem, device, {})["tile_depth"]
    return [
        config
        for config in space(problem, device, planner)
        if _TILES.get((int(config["tile_rows"]), int(config["tile_cols"]))) == config["num_warps"]
        and config["tile_depth"] == depth
        and config["num_stages"] in (3, 4)
    ]


def write(problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
    op, choice = problem.op, _choose(problem, device, params)
    assert isinstance(op, Matmul)
    programs = _tiles(problem, choice["tile_rows"], choice["tile_cols"])
    constants: dict[str, Value] = {
        **{axis: problem.sizes[axis.lower()] for axis in "MNK"},
        **{f"{operand}_T": op.is_transposed(operand) for operand in "AB"},
        **{side: choice[f"tile_{side.lower()}"] for side in ("ROWS", "COLS", "DEPTH")},
        "GROUP": _GROUP,
    }
    if choice["bulk"]:
        at_once = 2 if 2 * _shared_bytes(problem, choice) < shared_limit(device.arch) else 1
        programs = min(programs, at_once * device.units)
        constants |= {"MATRICES": op.output_shape()[0], "PROGRAMS": programs}
    recipe = Recipe(
        "matmul_bulk" if choice["bulk"] else "matmul",
        (programs, 1, 1),
        dict.fromkeys("ABO", problem.dtype),
        constants=constants,
        options=options_of(choice),
    )
    return one_kernel(planner, source_of("gemm/triton"), choice, recipe)


def _choose(problem: Problem, device: Device, given: Params) -> Choice:
    """The largest tile that the matrices fill, and of which most multiprocessors get one."""
    m, n, k = (problem.sizes[axis] for axis in "mnk")
    depth = 32 if problem.dtype == "float32" or k <= 32 else 64
    for (rows, cols), warps in _TILES.items():
        choice = {"tile_rows": rows, "tile_cols": cols, "tile_depth": depth}
        choice |= {"bulk": int(k >= _DEEP and _can_bulk(problem, device)), "num_warps": warps}
        choice["num_stages"] = 4 if k > 2 * depth else 2
        while choice["num_stages"] > 2 and not _fits(problem, device, choice):
            choice["num_stages"] -= 1
        if (
            rows < 2 * m
            and cols < 2 * n
            and (k >= _DEEP or rows * cols <= (128 if k > 2 * depth else 64) * 128)
            and rows * cols <= 32 * warps * _most_accumulators(problem)
            and _tiles(problem, rows, cols) >= 0.9 * device.units
            and _fits(problem, device, choice)
        ):
            break
    return choice | {name: int(value) for name, value in given.items()}


def _most_accumulators(problem: Problem) -> int:
    """Of a thread. Without tensor cores, the operands pass through its registers too."""
    return 64 if problem.dtype == "float32" else 128


def _tiles(problem: Problem, rows: int, cols: int) -> int:
    matrices, m, n = problem.op.output_shape()
    return matrices * -(-m // rows) * -(-n // cols)


def _can_bulk(problem: Problem, device: Device) -> bool:
    """Hopper's copy engine takes rows that start at multiples of 16 bytes."""
    shapes = *problem.op.input_shapes().values(), problem.op.output_shape()
    return (
        device.kind == "cuda"
        and device.capability >= 90
        and problem.dtype != "float32"
        and all(cols % 8 == 0 and rows * cols < 2**31 for _, rows, cols in shapes)
    )


def _shared_bytes(problem: Problem, config: Choice) -> int:
    rows, cols = config["tile_rows"], config["tile_cols"]
    stages = (rows + cols) * config["tile_depth"] * config["num_stages"]
    return (stages + config["bulk"] * rows * cols // 2) * ITEM_BYTES[problem.dtype]


def _fits(problem: Problem, device: Device, config: Choice) -> bool:
    return _shared_bytes(problem, config) <= shared_limit(device.arch)
