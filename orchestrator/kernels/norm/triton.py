"""Chooses the parameters of layernorm and softmax, and writes their launch."""

from orchestrator.kernels.common.program import Written, one_kernel
from orchestrator.kernels.common.space import Params, Space, Value, power_of_two
from orchestrator.kernels.common.triton_recipe import Recipe, options_of, source_of
from orchestrator.ops.base import Problem
from orchestrator.ops.norm import Layernorm
from orchestrator.planning.planners import Planner
from orchestrator.util.devices import Device

_LONGEST_STEP = 32768  # Values of a row that registers hold.
_PROGRAM_VALUES = 2048  # Short rows share a program up to this.


def space(problem: Problem, device: Device, planner: Planner) -> Space:
    def allows(config: dict[str, int]) -> bool:
        values = config["tile_rows"] * config["tile_cols"]
        each = values // (32 * config["num_warps"])
        return (4 <= each <= 64 or (each < 4 and config["num_warps"] == 1)) and values <= 2**15

    whole = power_of_two(problem.sizes["n"])
    axes = {
        "tile_rows": [2**p for p in range(8) if 2**p <= power_of_two(problem.sizes["m"])],
        "tile_cols": [whole] if whole <= _LONGEST_STEP else [4096, 8192, 16384],
        "num_warps": (1, 2, 4, 8, 16),
    }
    return Space(axes, allows)


def shortlist(problem: Problem, device: Device, planner: Planner) -> list[Params]:
    rows = _choose(problem, {})["tile_rows"]
    return [c for c in space(problem, device, planner) if c["tile_rows"] in (rows, 2 * rows)]


def write(problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
    op, choice = problem.op, _choose(problem, params)
    m, n = problem.sizes["m"], problem.sizes["n"]
    constants: dict[str, Value] = {"EPS": op.eps} if isinstance(op, Layernorm) else {}
    constants |= {"M": m, "N": n, "ROWS": choice["tile_rows"], "COLS": choice["tile_cols"]}
    recipe = Recipe(
        op.name,
        (-(-m // choice["tile_rows"]), 1, 1),
        {name: operand.dtype for name, operand in problem.operands.items()},
        constants=constants,
        options=options_of(choice),
    )
    return one_kernel(planner, source_of("norm/triton"), choice, recipe)


def _choose(problem: Problem, given: Params) -> dict[str, int]:
    whole = power_of_two(problem.sizes["n"])
    cols = whole if whole <= _LONGEST_STEP else 16384
    rows = max(1, min(_PROGRAM_VALUES // cols, 128, power_of_two(problem.sizes["m"]) // 256))
    warps = max(1, min(16, rows * cols // 512))
    choice = {"tile_rows": rows, "tile_cols": cols, "num_warps": warps}
    return choice | {name: int(value) for name, value in given.items()}
