"""Measures attention on masks that change, that are large, or that have few queries.

    .venv/bin/python benchmarks/attention.py changing | orders | rules       # on a CPU
    .venv/bin/python benchmarks/attention.py changing | topk | decode | video | heads

It prints Markdown tables, and exits with 1 if a target is missed. Let nothing else run meanwhile.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from attention_masks import ranks
from sweeps import Row, grid_sweep, microseconds, run_suite, sweep, table

_RULES = Path(__file__).with_name("attention_masks.py")
_ATTENTION = "op=attention", "device=cuda", "dtype=bfloat16", "head_dim=128"
_TOP_K = 16, 637, 64  # Heads, blocks of 64 tokens, and those that a block row keeps.


def _rule(name: str) -> str:
    return f"mask=function mask.function={_RULES}:{name}"


def _point(folder: str, keys: str) -> tuple[Row, float]:
    (row,), seconds = sweep(folder, *_ATTENTION, *keys.split())
    return row, seconds


def _figures(row: Row) -> list[str]:
    times = (microseconds(row[name]) for name in ("time_us", "baseline_time_us"))
    return [f"{1 - row['sparsity']:.1%}", *times]


def _device_us(call: Callable[[], object], repeats: int = 20) -> dict[str, float]:
    """The mean time of each kernel of a call, with a cold L2."""
    import torch

    flush = torch.empty(2**27, dtype=torch.int8, device="cuda")
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            flush.zero_()
            call()
        torch.cuda.synchronize()
    events = profile.key_averages()
    return {e.key: e.device_time_total / e.count for e in events if e.device_time_total}


def _planning_and_attention_us(call: Callable[[], object]) -> tuple[float, float]:
    times = _device_us(call)
    (planning,) = (us for name, us in times.items() if name.startswith("plan_"))
    return planning, times["attention_kernel"] + times.get("clear_kernel", 0)


def changing() -> dict[str, bool]:
    """100 calls with a new length and new documents each. The cache counts the builds."""
    import torch

    from orchestrator import nn

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype, longest = (torch.bfloat16, 8192) if device == "cuda" else (torch.float32, 1024)
    torch.manual_seed(0)
    seconds, builds, errors = [], [], []
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        for length in (torch.randperm(longest)[:100] + 1).tolist():
            q, k, v = torch.randn(3, 1, 16, length, 128, dtype=dtype, device=device)
            ids = (torch.rand(length, device=device) < 10 / length).cumsum(0)
            started = time.perf_counter()
            out = nn.attention(q, k, v, nn.Mask.documents(ids))
            out[0, 0, 0, 0].item()
            seconds.append(time.perf_counter() - started)
            builds.append(len(list(Path(os.environ["XDG_CACHE_HOME"]).rglob("builds/*/*.zip"))))
            kept = (ids[:, None] == ids).tril()
            right = torch.nn.functional.scaled_dot_product_attention(q, k, v, kept).float()
            errors.append(float((out - right).norm() / right.norm()))
        later = (f"{1e3 * figure(seconds[1:]):.2f}" for figure in (statistics.median, max))
        table(
            ["first call, s", "its builds", "later builds", "median, ms", "slowest, ms", "error"],
            [
                [
                    f"{seconds[0]:.1f}",
                    builds[0],
                    builds[-1] - builds[0],
                    *later,
                    f"{max(errors):.1e}",
                ]
            ],
        )
        targets = {"nothing is compiled after the first call": builds[-1] == builds[0] > 0}
        targets["all agree with SDPA"] = max(errors) < (1e-2 if device == "cuda" else 1e-5)
        return targets | (_beside_flex() if device == "cuda" else {})


def _beside_flex() -> dict[str, bool]:
    """Wall times, in turns, each from an idle GPU to the finished output."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    from orchestrator import nn

    tokens, make, attend = 8192, torch.compile(create_block_mask), torch.compile(flex_attention)
    q, k, v = torch.randn(3, 1, 16, tokens, 128, dtype=torch.bfloat16, device="cuda")
    ids, i = torch.zeros(tokens, dtype=torch.int64, device="cuda"), torch.arange(tokens).cuda()

    def in_document(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (ids[q_idx] == ids[kv_idx]) & (kv_idx <= q_idx)

    calls: dict[str, Callable[[], object]] = {
        "nn.attention": lambda: nn.attention(q, k, v, nn.Mask.documents(ids)),
        "FlexAttention": lambda: attend(
            q, k, v, block_mask=make(in_document, 1, 1, tokens, tokens)
        ),
    }
    walls: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(105):
        ids.copy_((torch.rand(tokens, device="cuda") < 10 / tokens).cumsum(0))
        for name, call in calls.items():
            torch.cuda.synchronize()
            started = time.perf_counter()
            call()
            torch.cuda.synchronize()
            walls[name].append((time.perf_counter() - started) * 1e6)
    ours, theirs = (statistics.median(times[5:]) for times in walls.values())
    table(["wall time", *walls], [["µs", microseconds(ours), microseconds(theirs)]])
    starts = torch.searchsorted(ids, ids)
    masks = {
        "documents, about 11": nn.Mask.documents(ids),
        "documents, one of 8100 and one of 92": nn.Mask.documents((i >= 8100).long()),
        "ranges, the same 11": nn.Mask.ranges(starts, i + 1),
        "ranges, causal": nn.Mask.ranges(0, i + 1),
    }
    found = {
        name: _planning_and_attention_us(lambda mask=mask: nn.attention(q, k, v, mask))  # type: ignore[misc]
        for name, mask in (masks | {"a boolean tensor": in_document(0, 0, i[:, None], i)}).items()
    }
    table(
        ["mask", "planning, µs", "attention, µs"],
        ([name, *map(microseconds, times)] for name, times in found.items()),
    )
    return {
        "planning takes at most 30 µs": all(found[name][0] <= 30 for name in masks),
        "less wall time than FlexAttention with its mask": ours < theirs,
    }


def topk() -> dict[str, bool]:
    import torch

    from orchestrator import nn

    heads, blocks, kept = _TOP_K
    order = ranks()
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "topk.npy"), order < kept)
        row, seconds = _point(folder, "mask=file mask.path=topk.npy mask.unit=block block=64")
    table(
        ["kept", "planned once, µs", "SDPA, µs", "point, s"], [[*_figures(row), f"{seconds:.0f}"]]
    )
    q, k, v = torch.randn(3, 1, heads, 64 * blocks, 128, dtype=torch.bfloat16, device="cuda")
    mask = nn.Mask.blocks(torch.tensor(order.argsort(-1)[..., :kept]).cuda(), block=64)
    planning, attention = _planning_and_attention_us(lambda: nn.attention(q, k, v, mask))
    share = planning / (planning + attention)
    line = [microseconds(planning), microseconds(attention), f"{share:.1%}"]
    table(["planning, µs", "attention, µs", "share"], [line])
    return {"planning is at most 2%": share <= 0.02, "the point takes at most 30 s": seconds <= 30}


def decode() -> dict[str, bool]:
    keys = "heads=32 op.kv_heads=8 op.q_len=1 op.kv_len=32768 mask=random mask.sparsity=0.75"
    with tempfile.TemporaryDirectory() as folder:
        axes = "backend=tvm,triton", "plan=tiles,device", "block=16,64"
        rows, _ = sweep(folder, *_ATTENTION, *keys.split(), *axes)
    table(
        ["backend", "plan", "block", "kept", "ours, µs", "SDPA, µs"],
        ([row["backend"], row["plan"], row["block"], *_figures(row)] for row in rows),
    )
    ours = (row["time_us"] for row in rows if (row["backend"], row["plan"]) == ("tvm", "tiles"))
    return {"at most 25 µs": max(ours) <= 25}


def _large(cases: dict[str, str]) -> dict[str, float]:
    lines, times = [], {}
    for name, keys in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            row, times[name] = _point(folder, f"{keys} {_rule(name)}")
        lines.append([name, *_figures(row), f"{row['tflops']:.0f}", f"{times[name]:.0f}"])
    table(["rule", "kept", "ours, µs", "SDPA, µs", "useful TFLOP/s", "point, s"], lines)
    return times


def video() -> dict[str, bool]:
    times = _large(dict.fromkeys(("hunyuan", "hunyuan_mod"), "seq_len=115200 heads=24"))
    return {"the point takes at most 90 s": max(times.values()) <= 90}


def heads() -> dict[str, bool]:
    return {"it runs": bool(_large({"band_by_head": "seq_len=100000 heads=40"}))}


def orders() -> dict[str, bool]:
    """On a CPU, with and without reordering and splitting."""
    masks: dict[str, dict[str, Any]] = {
        "dilated": {"mask": "dilated", "mask.window": 513},
        "natten2d": {"mask": "neighbourhood2d", "mask.grid": "[64,64]", "mask.window": "[13,13]"},
        "video3d": {"mask": "neighbourhood3d", "mask.grid": "[16,16,16]", "mask.window": "[5,7,7]"},
        "strided": {"mask": "function", "mask.function": f"{_RULES}:strided"},
    }
    plans = [dict.fromkeys(("plan.reorder", "plan.split"), when) for when in ("never", "auto")]
    common = ["op=attention", "device=cpu", "seq_len=4096", "plan=tiles", "measure.max_time=4"]
    with tempfile.TemporaryDirectory() as folder:
        rows = grid_sweep(
            folder, common, *(mask | plan for mask in masks.values() for plan in plans)
        )
    rows.sort(key=lambda row: row["point"])
    pairs = dict(zip(masks, zip(rows[::2], rows[1::2], strict=True), strict=True))
    table(
        ["mask", "by blocks, ms", "by default, ms", "its parts"],
        (
            [name, *(f"{row['time_us'] / 1e3:.1f}" for row in pair), pair[1]["reordered_parts"]]
            for name, pair in pairs.items()
        ),
    )
    return {
        "none is slower": all(
            new["time_us"] <= 1.05 * old["time_us"] for old, new in pairs.values()
        )
    }


# Prints the seconds from a rule to its plan's tables, in a new process and without the imports.
_PLANNING = f"""
import pathlib, time
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.kernels.attention import tvm_cpu
from orchestrator.masks.function import Function, cache_masks_in
from orchestrator.ops.attention import Attention
from orchestrator.planning.planners import Tiles
from orchestrator.store.store import Store
from orchestrator.util.devices import probe
cpu, started = probe(gpus=False).cpu, time.perf_counter()
cache_masks_in(Store(pathlib.Path(), print))
rule = Function(function={f"{_RULES}:sliding"!r}, unit="element", args={{}})
op = Attention(batch=1, heads=8, q_len=2**17, kv_len=2**17, head_dim=64)
Tvm().generate(op.problem(rule, "float32"), cpu, Tiles(), {{}})
print(time.perf_counter() - started)
"""


def rules() -> dict[str, bool]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", _PLANNING]
        first, second = (float(subprocess.check_output(command, cwd=folder)) for _ in range(2))
    table(["first time, s", "second time, s"], [[f"{first:.1f}", f"{second:.1f}"]])
    return {"the second time takes at most 2 s": second <= 2}


if __name__ == "__main__":
    suites = changing, topk, decode, video, heads, orders, rules
    run_suite(__doc__, {suite.__name__: suite for suite in suites})
