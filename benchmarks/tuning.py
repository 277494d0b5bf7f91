"""Measures the figures of docs/performance.md on tuning. It needs a GPU.

    .venv/bin/python benchmarks/tuning.py tuning | fault

It prints Markdown tables, and exits with 1 if a target is missed. Let nothing else run meanwhile.
"""

import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml
from sweeps import RUN, microseconds, run_suite, sweep, table

from orchestrator.backends.compiler import compiled
from orchestrator.backends.triton.backend import Triton
from orchestrator.kernels.common.space import Params
from orchestrator.kernels.common.triton_recipe import parameters_of
from orchestrator.masks.patterns import Stride
from orchestrator.measure import harness
from orchestrator.measure.records import MeasureSettings, Runnable, Timing
from orchestrator.ops.attention import Attention
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Tiles
from orchestrator.util import devices
from orchestrator.util.sources import module_of

_TUNED = ("op=attention", "backend=triton", "heads=32", "seq_len=4096", "plan=tiles", "tuning=full")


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
    runnables = [Runnable(backend, c.plan, compiled(c)) for c in candidates]
    config = yaml.safe_load((RUN.parent / "conf/config.yaml").read_text())
    settings = MeasureSettings(**config["measure"] | {"min_samples": 100})
    outcomes = harness.measure(problem, device, settings, runnables).outcomes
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
            assert candidate.assembly
            (part,), (step,) = candidate.assembly.parts.values(), candidate.assembly.steps
            scalars = {name: step.scalars[name] for name in part.recipe.at_each_call}
            absent = dict.fromkeys(parameters_of(part.source, "attention")[4:])  # Score options.
            unused = {  # Such as the log-sum-exp, and the parts of split rows.
                name: torch.empty(4, dtype=getattr(torch, dtype), device="cuda")
                for name, dtype in part.recipe.tensors.items()
                if name in step.args
            }
            arguments = absent | unused | part.recipe.constants | tables | scalars
            configs.append(triton.Config(arguments, **part.recipe.options))
        module = module_of(part.source)
        function = triton.jit(module.attention.fn, do_not_specialize=list(scalars))  # As ours.
        kernel = triton.autotune(configs, key=[])(function)
        tensors = torch.randn(4, *problem.op.output_shape(), dtype=torch.float16, device="cuda")
        started = time.perf_counter()
        kernel[lambda meta: (problem.repeats * meta["job_count"],)](*tensors)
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


if __name__ == "__main__":
    run_suite(__doc__, {"tuning": tuning, "fault": fault})
