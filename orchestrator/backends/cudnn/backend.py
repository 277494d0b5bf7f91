"""`backend=cudnn`: the Flex Attention and the block-sparse attention of cuDNN's front end."""

import functools
import importlib
import time

import numpy as np

from orchestrator.backends.base import Candidate
from orchestrator.backends.library.block_lists import Blocks, listed
from orchestrator.backends.library.gpu_attention import GpuAttention
from orchestrator.backends.library.passes import Results, bind_passes, call_of_pass
from orchestrator.kernels.common.space import Params, Space
from orchestrator.ops.attention import attention_of
from orchestrator.ops.base import Array, Problem
from orchestrator.planning import forms
from orchestrator.planning.planners import Layout, Plan, Planner
from orchestrator.runtime.build import Build
from orchestrator.runtime.launcher import Call
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError, Status

_MOST_BOUNDS = 2**28  # Of all queries' ranges.


class Cudnn(GpuAttention):
    """nvidia-cudnn-frontend. Its routine `ranges` takes any mask, and `blocksN` whole blocks."""

    imports = "torch", "cudnn.flex_attention"
    distribution, largest_head = "nvidia-cudnn-frontend", 128
    lacks = "softcap", "alibi", "bias", "sinks"

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        """`packed` ranges put the queries of the heads that share a key head into one tile."""
        op, mask = attention_of(problem), problem.masks["output"]
        routines = [f"blocks{side}" for side in (128, 64) if _takes_blocks(problem, device, side)]
        may_pack = op.group > 1 and mask.heads == 1 and op.has_forward
        return Space({"routine": [*routines, "ranges", *["packed"] * may_pack]})

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        op, mask, started = attention_of(problem), problem.masks["output"], time.perf_counter()
        params = params or next(iter(self.space(problem, device, planner)))
        if side := _side(params):
            blocks = Blocks(mask, (side, side))
            counts, columns = listed(blocks.kept, mask.batch)
            tables = {"counts": counts, "columns": columns[..., : max(1, counts.max())]}
            stacked = {n: _for_each_head(t, op.batch, op.heads) for n, t in tables.items()}
            return self.candidate(device, blocks.plan(planner.name, stacked), params)
        most = max(1, _MOST_BOUNDS // (2 * op.batch * mask.heads * op.q_len))
        if (ranges := forms.ranges_of(mask, most)) is None:
            raise StageError(
                Status.UNSUPPORTED, f"cuDNN: a query keeps over {most:,} ranges of keys"
            )
        starts, ends = ranges
        # A query keeps the keys before its first bound, and then those between two bounds.
        pairs = np.where((starts < ends)[..., None], np.stack([starts, ends], -1), op.kv_len)
        bounds = np.insert(pairs.astype(np.int32).reshape(*starts.shape[:2], -1), 0, 0, axis=2)
        if not bounds[..., 1].any():
            bounds = bounds[..., 2:]
        bounds = _for_each_head(
            bounds.reshape(mask.batch, mask.heads, op.q_len, -1), op.batch, mask.heads
        )
        bounds = bounds.transpose(1, 3, 0, 2).reshape(mask.heads, -1, op.batch * op.q_len)
        stats = {"split_ms": (time.perf_counter() - started) * 1e3}
        plan = Plan(planner.name, Layout.MATRIX, {"bounds": np.ascontiguousarray(bounds)}, stats)
        return self.candidate(device, plan, params)

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        op, settings = attention_of(problem), self.settings(build)
        if side := _side(settings):
            return _blocks(problem, side, buffers)
        flex = importlib.import_module("cudnn.flex_attention")
        plan = flex.create_mask_plan(
            buffers["bounds"],
            *(buffers[name].transpose(1, 2) for name in "QKV"),
            pack_gqa=settings["routine"] == "packed",
            build_backward=op.has_backward,
        )
        options = {"mask_plan": plan, "softmax_scale": op.scale, "return_lse": op.lse}

        def attend(*arrays: Array) -> Results:
            found = flex.flex_attn_func(*(x.transpose(1, 2) for x in arrays), **options)
            out, lse = found if op.lse else (found, None)
            return {"O": out.transpose(1, 2), "LSE": lse}

        return bind_passes(problem, buffers, attend)


def _side(params: Params) -> int:
    """Of the routine's blocks, or 0."""
    routine = str(params["routine"])
    return int(routine.removeprefix("blocks")) if routine.startswith("blocks") else 0


def _takes_blocks(problem: Problem, device: Device, side: int) -> bool:
    """These are its limits on Hopper."""
    op, mask = attention_of(problem), problem.masks["output"]
    fits = device.arch == "sm_90" and not (op.q_len % side or op.kv_len % side)
    fits &= op.head_dim in (64, 96, 128) and not mask.partial.size
    if op.has_backward:
        fits &= (problem.dtype, op.head_dim, op.group) == ("bfloat16", 128, 1)
    return fits and bool(((blocks := Blocks(mask, (side, side))).kept == blocks.whole).all())


def _for_each_head(table: np.ndarray, batch: int, heads: int) -> np.ndarray:
    return np.ascontiguousarray(np.broadcast_to(table, (batch, heads, *table.shape[2:])))


def _blocks(problem: Problem, side: int, buffers: dict[str, Array]) -> Call:
    api, op = importlib.import_module("cudnn.block_sparse_attention.api"), attention_of(problem)
    arrays = [buffers[name] for name in "QKV"]
    columns = buffers["columns"]
    counts = buffers["counts"]
    are_equal = bool((counts == columns.shape[-1]).all())
    lists = {"q2k_block_index": columns, "q2k_block_nums": None if are_equal else counts}
    options = {**lists, "sparse_block_size": side, "softmax_scale": op.scale}
    attend = functools.partial(api.block_sparse_attention_forward, *arrays, **options)
    has_empty_rows, metadata = not bool(counts.all()), None
    if op.has_backward and side == 64:  # Its table from keys to queries is made once, as ours is.
        metadata = api.block_sparse_attention_backward_metadata(
            **lists, seqlen_q=op.q_len, seqlen_k=op.kv_len
        )

    def forward() -> Results:
        return dict(zip(("O", "LSE"), attend(allow_empty_block_nums=has_empty_rows), strict=True))

    def backward(results: Results, again: bool) -> Results:
        given = buffers["dO"], *arrays, results["O"], results["LSE"]
        found = api.block_sparse_attention_backward(*given, **options, metadata=metadata)
        return dict(zip(("dQ", "dK", "dV"), found, strict=True))

    return call_of_pass(problem, forward, backward)
