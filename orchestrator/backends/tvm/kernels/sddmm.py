"""SDDMM: which template a device gets, its parameters, and the tiles that they ask for."""

from orchestrator.backends.base import Params
from orchestrator.backends.tvm.templates import ceil_div, render
from orchestrator.devices import Device
from orchestrator.ops.base import Problem
from orchestrator.planning.base import Plan, Planner

Choice = dict[str, int]

_LANES = {"x86-64-v4": 16, "x86-64-v3": 8}  # float32 lanes; SSE and NEON have 4.
_THIRTY_TWO_REGISTERS = {"x86-64-v4", "aarch64"}


def unsupported(problem: Problem, device: Device) -> str | None:
    mask = problem.masks["output"]
    if len(mask.blocks) > 1 or mask.elements is not None:
        return "sddmm needs a mask of whole blocks that all heads share"
    if device.kind == "cpu" and problem.dtype != "float32":
        return f"on a CPU, sddmm runs in float32 only, not {problem.dtype}"
    if problem.dtype == "bfloat16" and _capability(device) < 80:
        return f"bfloat16 needs sm_80 or later, and this is {device.arch}"
    return None


def shortlist(problem: Problem, device: Device) -> list[Params]:
    if device.kind == "cpu":
        shapes = [(4, 2), (4, 3), (8, 1)]
        if device.arch in _THIRTY_TWO_REGISTERS:
            shapes = [(8, 2), (8, 3), (4, 4), (16, 1)]
        return [{"reg_rows": rows, "reg_strips": strips} for rows, strips in shapes]
    if problem.dtype == "float32":
        return [{"thread_rows": rows} for rows in (4, 8, 16)]
    return [{"warp_rows": rows, "span": span} for rows in (16, 32, 64) for span in (64, 256)]


def write(
    problem: Problem, device: Device, planner: Planner, params: Params
) -> tuple[Plan, str, Params]:
    given = {name: int(value) for name, value in params.items()}
    if device.kind == "cpu":
        template, choose = "sddmm_cpu", _simd
    elif problem.dtype == "float32":
        template, choose = "sddmm_cuda_float32", _cuda_float32
    else:
        template, choose = "sddmm_tensor_core", _tensor_core
    plan, choice = choose(problem, device, planner, given)
    matrices, blocks, bm, bn = plan.output_shape(problem)
    if not blocks:
        return plan, render("nothing", name="sddmm", on_gpu=device.kind == "cuda"), {}
    tiles, tile_rows, tile_cols = plan.tables["slots"].shape
    source = render(
        template,
        **problem.sizes,
        **choice,
        dtype=problem.dtype,
        matrices=matrices,
        blocks=blocks,
        bm=bm,
        bn=bn,
        tiles=tiles,
        tile_rows=tile_rows,
        tile_cols=tile_cols,
    )
    return plan, source, dict(choice)


def _simd(problem: Problem, device: Device, planner: Planner, given: Choice) -> tuple[Plan, Choice]:
    mask = problem.masks["output"]
    bm, bn = mask.block
    lanes = min(_LANES.get(device.arch, 4), 1 << (bn - 1).bit_length())
    # Two FMA ports with four cycles of latency want eight accumulators or more.
    most = 16 if device.arch in _THIRTY_TWO_REGISTERS else 12
    rows = ceil_div(bm, ceil_div(bm, 4))
    choice = {"lanes": lanes, "reg_rows": rows, "reg_strips": min(8, most // rows)} | given
    return planner.plan(mask, (1, 2 * choice["reg_strips"])), choice


def _cuda_float32(
    problem: Problem, device: Device, planner: Planner, given: Choice
) -> tuple[Plan, Choice]:
    return _tiles_of(problem, planner, 64, 64), {"thread_rows": 8} | given


def _tensor_core(
    problem: Problem, device: Device, planner: Planner, given: Choice
) -> tuple[Plan, Choice]:
    fixed = {"warps": 4, "mma_k": 16 if _capability(device) >= 80 else 8}
    choice = fixed | {"warp_rows": 64, "span": 256} | given
    return _tiles_of(problem, planner, choice["warp_rows"], choice["span"]), choice


def _tiles_of(problem: Problem, planner: Planner, rows: int, columns: int) -> Plan:
    """Tiles of as many blocks as fit in rows x columns elements; a larger block is a tile."""
    mask = problem.masks["output"]
    return planner.plan(mask, (max(1, rows // mask.block[0]), max(1, columns // mask.block[1])))


def _capability(device: Device) -> int:
    return int(device.arch.removeprefix("sm_"))
