"""FlexAttention. It compiles itself in the prepare step, on the measuring node."""

import functools

from orchestrator.backends.library.block_lists import LISTS, Blocks, lookup
from orchestrator.backends.library.passes import bind_passes, refusal
from orchestrator.kernels.common.space import Params, Space
from orchestrator.ops.attention import Attention, attention_of
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.planners import Plan, Tiles
from orchestrator.runtime.build import Build
from orchestrator.runtime.launcher import Call
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError, Status, failure_of
from orchestrator.util.sources import module_of

_SOURCE = """\
import torch
from torch.nn.attention.flex_attention import AuxRequest, flex_attention


def mask_mod(kinds, elements):
    def keeps(batch, head, i, j):
        return {rule}

    return keeps


@torch.compile(dynamic=False, fullgraph=True, options={settings})
def attend(block_mask, slopes, bias, q, k, v, sinks=None):
    # For {shapes}.
    def score_mod(score, batch, head, i, j):
        return {score}

    options = {options}
    out, (lse, *_) = flex_attention(
        q, k, v, score_mod, block_mask, return_aux=AuxRequest(lse={has_lse}), **options
    )
    if sinks is not None:
        total = torch.logaddexp(lse, sinks[:, None])
        out, lse = (out * (lse - total).exp()[..., None]).to(out.dtype), total
    return {{"O": out, "LSE": lse}}
"""
_SIDES = 16, 32, 64, 128
# The block mask's rows and columns, and the warps.
_SHORT = (16, 16, 1), (32, 32, 2), (64, 16, 4), (64, 64, 4), (128, 64, 8)


def unsupported(problem: Problem, device: Device) -> str | None:
    if device.kind == "cuda" and problem.sizes["k"] < 16:
        return "FlexAttention needs heads of at least 16 values"
    if device.kind != "cpu":
        return None
    if attention_of(problem).has_backward:
        return "FlexAttention has no backward pass on a CPU"
    return refusal(problem, "on a CPU, FlexAttention", "sinks", "lse")


def space(problem: Problem, device: Device) -> Space:
    def allows(config: dict[str, int]) -> bool:
        return 8 <= config["tile_rows"] // config["num_warps"] <= 32

    blocks = dict.fromkeys(("tile_rows", "tile_cols"), _sides(problem))
    if device.kind == "cpu":
        return Space(blocks)
    return Space({**blocks, "num_warps": (1, 2, 4, 8), "num_stages": (2, 3)}, allows)


def shortlist(problem: Problem, device: Device) -> list[Params]:
    """Blocks under both the mask's and 64 skip no more, and only make the tiles small.

    For the backward pass, only blocks of 64 come near its default.
    """
    return [
        {"tile_rows": rows, "tile_cols": cols}
        | ({"num_warps": warps, "num_stages": 3} if device.kind == "cuda" else {})
        for rows, cols, warps in _SHORT
        if rows >= min(64, problem.block["m"]) and cols >= min(64, problem.block["n"])
        if (rows, cols) == (64, 64) or not attention_of(problem).has_backward
    ]


def _sides(problem: Problem) -> tuple[int, ...]:
    """Its backward pass has no kernel for blocks of 16."""
    return _SIDES[attention_of(problem).has_backward :]


def write(problem: Problem, planner: Tiles, params: Params) -> tuple[Plan, Params, str]:
    """Without parameters, torch's defaults hold: blocks of 128, and its choice of kernel."""
    op, mask = attention_of(problem), problem.masks["output"]
    block = int(params.get("tile_rows", 128)), int(params.get("tile_cols", 128))
    blocks = Blocks(mask, block)
    rule, tables = (problem.formula, {}) if problem.formula else lookup(mask)
    tables |= blocks.lists()
    kernel = {name: int(value) for name, value in params.items() if name.startswith("num_")}
    if kernel:  # A CPU has none.
        kernel |= {"BLOCK_M": block[0], "BLOCK_N": block[1]}
        kernel |= _backward_tiles(*block) if op.has_backward else {}
    # torch compiles a function a few times only, so each problem gets a source of its own.
    sizes = {name: table.shape for name, table in tables.items()}
    source = _SOURCE.format(
        rule=rule,
        shapes=f"{op.kind} in {problem.dtype}, {op.input_shapes()}, and tables {sizes}",
        score=_score(op),
        options={"scale": op.scale, "enable_gqa": op.group > 1, "kernel_options": kernel},
        # Only then does it consider a backward kernel for small blocks. The options still decide.
        settings={"max_autotune": op.has_backward and min(block) < 128},
        has_lse=op.lse or op.sinks,
    )
    return blocks.plan(planner.name, tables), params, source


def _score(op: Attention) -> str:
    score = f"torch.tanh(score / {op.softcap}) * {op.softcap}" if op.softcap else "score"
    score += f" - slopes[head] * (i + {op.first_query} - j).abs()" if op.alibi else ""
    return score + (" + bias[head, i, j]" if op.bias else "")


def _backward_tiles(rows: int, columns: int) -> dict[str, int]:
    """A program has one block's keys or queries, and visits half as many of the others a step."""
    sides = min(rows, max(16, columns // 2)), columns, rows, min(columns, max(16, rows // 2))
    names = "M1", "N1", "M2", "N2"
    return {f"bwd_BLOCK_{name}": side for name, side in zip(names, sides, strict=True)}


def bind(problem: Problem, buffers: dict[str, Array], settings: Params, build: Build) -> Call:
    import torch._functorch.config
    import torch._inductor.config
    from torch._dynamo.exc import TorchDynamoException
    from torch.nn.attention.flex_attention import BlockMask

    torch._inductor.config.compile_threads = 1  # A pool would go on working while we time.
    torch._functorch.config.donated_buffer = False  # Or a backward pass could run only once.
    module = module_of(build.files["call.py"].decode())
    block_mask = BlockMask.from_kv_blocks(
        *(buffers[name] for name in LISTS),
        BLOCK_SIZE=(settings.get("tile_rows", 128), settings.get("tile_cols", 128)),
        mask_mod=module.mask_mod(buffers.get("kinds"), buffers.get("elements")),
        seq_lengths=problem.masks["output"].shape,
    )
    constants = block_mask, buffers.get("slopes"), buffers.get("bias")
    call = bind_passes(problem, buffers, functools.partial(module.attend, *constants))
    try:
        call.renew()
        call()
    except TorchDynamoException as error:
        failure = failure_of(error, Status.COMPILE_ERROR)
        raise StageError(failure.status, failure.message, failure.log, failure.transient) from error
    return call
