"""Measures the planner for docs/performance.md. It needs no GPU, and compiles nothing.

    scripts/setup dev  # A GPU's candidates record the version of NVRTC, which this installs.
    .venv/bin/python benchmarks/planning.py

It prints Markdown tables, and exits with 1 if a target is missed. Let nothing else run meanwhile.
"""

import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import attention_masks
import numpy as np
from sweeps import finish, table

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.masks.base import MaskSource
from orchestrator.masks.compound import Intersection
from orchestrator.masks.function import Function
from orchestrator.masks.patterns import Fixed, Random, Stride, Window
from orchestrator.masks.token_patterns import Causal, Neighbourhood
from orchestrator.ops.attention import Attention
from orchestrator.ops.base import Problem
from orchestrator.ops.masked_matmul import Sddmm, Spmm
from orchestrator.planning import boxes
from orchestrator.planning.planners import Boxes, Tiles
from orchestrator.planning.tiles import Tiler, Work
from orchestrator.search.plans import Cubes
from orchestrator.util import devices

TOKENS = 65536
H100 = devices.Device("cuda", "H100", "sm_90", 132, {})
ProblemFactory = Callable[[devices.Device], Problem]


def factory(op: Sddmm | Spmm, mask: MaskSource) -> ProblemFactory:
    return lambda device: op.problem(mask, "float32" if device.kind == "cpu" else "float16")


def tiles(device: devices.Device, problem: Problem) -> None:
    Tvm().generate(problem, device, Tiles(), {})


def box_plans(device: devices.Device, problem: Problem) -> None:
    (split,) = Cubes(granularity="auto", max_boxes=512).splits(problem)
    boxes.tree(split)
    Tvm().generate(problem, device, Boxes.of("cubes", split), {})


def speed() -> dict[str, bool]:
    """From the mask to the kernels' source and tables."""
    sddmm = Sddmm(batch=1, heads=8, m=TOKENS, n=TOKENS, k=64)
    spmm = Spmm(batch=1, heads=8, m=TOKENS, n=64, k=TOKENS)
    random = Random(sparsity=0.9, seed=0)
    band = Intersection.model_validate({"a": Window(local=17), "b": Causal(offset=0)})
    problems = {
        "sddmm, random 10%": factory(sddmm, random),
        "spmm, random 10%": factory(spmm, random),
        "sddmm, causal band": factory(sddmm, band),
    }
    cpu = devices.probe(gpus=False).cpu
    plans = {"tiles, CPU": (tiles, cpu), "tiles, H100": (tiles, H100), "boxes": (box_plans, cpu)}
    seconds, peaks = {}, {}
    for name, make in problems.items():
        seconds[name] = [
            timed(partial(plan, device, make(device))) for plan, device in plans.values()
        ]
        tracemalloc.start()
        for plan, device in plans.values():
            plan(device, make(device))
        peaks[name] = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
    print(f"{cpu.model}\n")
    table(
        ["4096 x 4096 blocks", *(f"{name}, s" for name in plans), "peak MiB"],
        ([name, *(f"{s:.1f}" for s in seconds[name]), f"{peaks[name]:.0f}"] for name in problems),
    )
    return {
        "planning takes under 5 s": max(map(max, seconds.values())) < 5,
        "a band takes under a bit an element": peaks["sddmm, causal band"] < TOKENS**2 / 2**23,
    }


def timed(work: Callable[[], None]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def attention() -> dict[str, bool]:
    """From a mask of 16,384 tokens to the tables of one pass on an H100, with 16 heads of 128."""
    tokens = np.random.default_rng(0).permutation(16384)
    rules: dict[str, Callable[[Any, Any], Any]] = {
        "dilated": attention_masks.dilated,
        "dilated, shuffled": lambda i, j: attention_masks.dilated(tokens[i], tokens[j]),
        "strided": partial(attention_masks.strided, 0),
        "longformer": partial(attention_masks.longformer, 0),
        "random 1% of the elements": lambda i, j: (tokens[i] * 31 + 7) * tokens[j] % 16381 < 164,
    }
    masks: dict[str, MaskSource] = {
        "causal": Causal(offset=0),
        "natten2d": Neighbourhood(grid=[128, 128], window=[13, 13]),
        "video3d": Neighbourhood(grid=[16, 32, 32], window=[7, 11, 11]),
    }
    for name, rule in rules.items():
        by_head = partial(lambda rule, head, i, j: rule(i, j), rule)
        masks[name] = Function(function=name, unit="element", args={}, callable=by_head)
    sizes, seconds = {"batch": 1, "heads": 16, "q_len": 16384, "kv_len": 16384, "head_dim": 128}, {}
    for name, mask in masks.items():
        ops = (Attention.model_validate(sizes | {"pass": one}) for one in ("forward", "backward"))
        seconds[name] = [timed(partial(tiles, H100, op.problem(mask, "bfloat16"))) for op in ops]
    lines = ([name, *(f"{s:.1f}" for s in own)] for name, own in seconds.items())
    table(["mask", "forward, s", "backward, s"], lines)
    return {"attention's planning takes at most 3 s": max(map(max, seconds.values())) <= 3}


def fill() -> dict[str, bool]:
    """Kept blocks over all the places of 64 x 64 tiles, at 4096 tokens and block 16."""
    patterns = {
        "stride": Stride.model_validate({"local": 4, "global": 1, "stride": 4}),
        "fixed": Fixed.model_validate({"local": 4, "global": 1}),
    }
    fills = {}
    for name, pattern in patterns.items():
        grid = pattern.mask((4096, 4096), (16, 16)).blocks[0]
        shuffles = (
            np.random.default_rng(seed).permuted([range(256)] * 2, axis=1) for seed in range(20)
        )
        own, *others = (
            grid.sum() / (16 * len(Tiler(Work((16, 16, 64), 1, one[None])).tiling(4, 4)))
            for one in (grid, *(grid[np.ix_(*order)] for order in shuffles))
        )
        fills[name] = own, min(others)
    table(
        ["mask", "fill", "worst of 20 shuffles"],
        ([name, *(f"{share:.1%}" for share in pair)] for name, pair in fills.items()),
    )
    return {"tiles are at least 85% full": min(map(min, fills.values())) >= 0.85}


if __name__ == "__main__":
    finish(speed() | attention() | fill())
