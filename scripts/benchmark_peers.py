"""Measures the figures of docs/performance.md on Triton, its peers and tuning. It needs a GPU.

    .venv/bin/python scripts/benchmark_peers.py kernels | tuning | fault

It prints Markdown tables, and exits with 1 if a target is missed. Let nothing else run meanwhile.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml
from benchmark import RUN, Row, finish, microseconds, sweep, table

from orchestrator import devices
from orchestrator.backends.base import Params
from orchestrator.backends.triton.backend import Triton
from orchestrator.masks.stride import Stride
from orchestrator.measure import harness
from orchestrator.measure.records import Contender, MeasureSettings, Timing
from orchestrator.ops.attention import Attention
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Tiles
from orchestrator.sources import module_of

# What short kernels with tiles chosen by hand reach on an H100, in µs, by op and block. They are
# for the stride, fixed, window and random masks, or for SpMM's three sparsities.
TARGETS_US = {
    ("sddmm", 16): (164, 250, 137, 109),
    ("sddmm", 32): (174, 167, 102, 77),
    ("sddmm", 64): (176, 160, 82, 61),
    ("attention", 16): (131, 113, 67, 156),
    ("attention", 64): (144, 124, 66, 62),
    ("spmm", 16): (526, 276, 129),
    ("spmm", 32): (315, 166, 81),
    ("spmm", 64): (203, 106, 54),
    ("spmm", 128): (160, 83, 49),
}
_MASKS = "stride", "fixed", "window", "random"
_SPARSITIES = "50%", "75%", "90%"
_TUNED = ("op=attention", "backend=triton", "heads=32", "seq_len=4096", "plan=tiles", "tuning=full")


def kernels() -> dict[str, bool]:
    with tempfile.TemporaryDirectory() as folder:
        rows, _ = sweep(folder, "+experiment=peers")
    cases: dict[tuple[str, int, str], dict[str, Row]] = {}
    for row in rows:
        mask = row["mask"].replace("union", "random")
        name = f"{row['mask.sparsity']:.0%}" if row["op"] == "spmm" else mask
        cases.setdefault((row["op"], row["block"], name), {})[row["backend"]] = row
    lines, targets = [], {}
    for (op, block), times in TARGETS_US.items():
        for name, target in zip(_SPARSITIES if op == "spmm" else _MASKS, times, strict=True):
            ours, peer = (cases[op, block, name][backend] for backend in ("triton", "torch"))
            us = [ours["time_us"], peer["time_us"], ours["baseline_time_us"]]
            ratios = f"{us[1] / us[0]:.2f}", f"{us[0] / target:.2f}"
            lines.append([op, block, name, *(f"{t:.0f}" for t in us), ratios[0], target, ratios[1]])
            targets[f"{op}, block {block}, {name}: within 10% of {target}"] = us[0] <= 1.1 * target
    print(f"{rows[0]['device_model']}\n")
    times_of = [f"{side} µs" for side in ("Triton", "torch", "dense")]
    table(
        ["op", "block", "mask", *times_of, "torch / Triton", "target µs", "Triton / target"], lines
    )
    return {target: met for target, met in targets.items() if not met} or {"all targets": True}


def tuning() -> dict[str, bool]:
    """Five sweeps from empty caches and one `triton.autotune`, then their winners in turns."""
    runs = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as folder:
            (row,), seconds = sweep(folder, *_TUNED)
        runs.append(("kernelsweep", row["trials"], seconds, row["kernel_params"]))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        runs.append(("triton.autotune", *pool.apply(_autotune)))

    problem, device, backend = _problem(), _gpu(), Triton()
    candidates = (backend.generate(problem, device, Tiles(), run[3]) for run in runs)
    contenders = [Contender(backend, c.plan, backend.compile(c)) for c in candidates]
    config = yaml.safe_load((RUN.parent / "conf/config.yaml").read_text())
    settings = MeasureSettings(**config["measure"] | {"min_samples": 100})
    outcomes = harness.measure(problem, device, settings, contenders).outcomes
    *ours, theirs = times = [o.median_us for o in outcomes if isinstance(o, Timing)]
    table(
        ["tuner", "configurations", "seconds", "winner", "its µs"],
        (
            [name, count, f"{seconds:.1f}", ", ".join(map(str, params.values())), microseconds(us)]
            for (name, count, seconds, params), us in zip(runs, times, strict=True)
        ),
    )
    factor, spread = runs[-1][2] / max(run[2] for run in runs[:-1]), max(ours) / min(ours) - 1
    return {
        f"at least 4x as fast as triton.autotune (our slowest: {factor:.1f}x)": factor >= 4,
        "each winner within 2% of its winner, or better": max(ours) <= 1.02 * theirs,
        f"five winners within 3% of each other ({spread:.1%})": spread <= 0.03,
    }


def _problem() -> Problem:
    op = Attention(batch=1, heads=32, q_len=4096, kv_len=4096, head_dim=64)
    return op.problem(Stride.model_validate({"local": 4, "global": 1, "stride": 4}), "float16")


def _gpu() -> devices.Device:
    return next(iter(devices.probe().gpus.values()))


def _autotune() -> tuple[int, float, Params]:
    """Only its first call counts: the imports, the tables and the tensors are there beforehand."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        import torch
        import triton

        problem, device, backend = _problem(), _gpu(), Triton()
        space, configs = list(backend.space(problem, device, Tiles())), list[Any]()
        for params in space:
            candidate = backend.generate(problem, device, Tiles(), params)
            tables = {n: torch.tensor(t, device="cuda") for n, t in candidate.plan.tables.items()}
            recipe = candidate.recipe
            configs.append(triton.Config(recipe.constants | tables, **recipe.options))
        kernel = triton.autotune(configs, key=[])(module_of(candidate.source).attention)
        tensors = torch.randn(4, *problem.op.output_shape(), dtype=torch.float16, device="cuda")
        started = time.perf_counter()
        kernel[lambda meta: (problem.repeats * meta["JOBS"],)](*tensors)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - started
    best = next(index for index, config in enumerate(configs) if config is kernel.best_config)
    return len(space), seconds, space[best]


def fault() -> dict[str, bool]:
    """The example kernel alone, and then on the device that a wild twin of it has just used."""
    good = (RUN.parent / "examples/rmsnorm.py").read_text()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "good.py").write_text(good)
        Path(folder, "wild.py").write_text(good.replace("tl.store(out +", "tl.store(out + 2**40 +"))
        (alone,), _ = sweep(folder, "op=custom", "op.path=good.py", "workdir=alone")
        # With one builder, the points reach the device in their order.
        both = "op=custom", "op.path=wild.py,good.py", "cluster.cpus=1"
        (wild, after), _ = sweep(folder, *both, check=False)
    rows = {"good, alone": alone, "wild": wild, "good, after it": after}
    table(
        ["kernel", "status", "µs", "torch µs", "error"],
        (
            [
                k,
                r["status"],
                *(f"{r[t]:.1f}" if r[t] else "" for t in ("time_us", "baseline_time_us")),
                r["error"] or "",
            ]
            for k, r in rows.items()
        ),
    )
    return {
        "the wild kernel is a runtime_error": wild["status"] == "runtime_error",
        "the next one's time is within 2%": abs(after["time_us"] / alone["time_us"] - 1) <= 0.02,
    }


def main() -> None:
    suites = {"kernels": kernels, "tuning": tuning, "fault": fault}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    finish(suites[parser.parse_args().suite]())


if __name__ == "__main__":
    main()
