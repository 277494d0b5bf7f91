"""Measures the figures of docs/performance.md, through the command that users run.

    .venv/bin/python benchmarks/sweeps.py main-job | busy | gpu | cpu-plans | gpu-plans

It prints Markdown tables, and exits with 1 if a target is missed. Let nothing else run meanwhile.
"""

import argparse
import contextlib
import json
import operator
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

RUN = Path(__file__).resolve().parents[1] / "run.py"
MAIN_JOB = ("seq_len=128,256,512",)
Row = dict[str, Any]
# What it is of, the figure, "at least" or "at most", and the target.
Figure = tuple[str, float, str, float]


def sweep(folder: str, *overrides: str, check: bool = True) -> tuple[list[Row], float]:
    """The rows of a sweep, and its wall time."""
    command = [sys.executable, str(RUN), "-m", *overrides, "hydra.sweep.dir=out"]
    shutil.rmtree(Path(folder, "out"), ignore_errors=True)  # Or the results would go to out-2.
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, stdout=sys.stderr, check=check)
    seconds = time.perf_counter() - started
    lines = Path(folder, "out", "results.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines], seconds


def fresh_sweep(*overrides: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        return sweep(folder, *overrides)[0]


def grid_sweep(folder: str, common: list[str], *grids: dict[str, Any]) -> list[Row]:
    """One sweep of several grids."""
    spelt = [
        {k: ",".join(map(str, v)) if isinstance(v, list) else str(v) for k, v in grid.items()}
        for grid in grids
    ]
    path = Path(folder, "conf", "experiment", "it.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    config = yaml.safe_dump({"hydra": {"sweeper": {"grids": spelt}}}, sort_keys=False)
    path.write_text(f"# @package _global_\n{config}")
    found = f"hydra.searchpath=[file://{path.parents[1].resolve()}]"
    return sweep(folder, *common, "+experiment=it", found)[0]


def table(headers: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    for cells in (headers, ["---"] * len(headers), *lines):
        print("| " + " | ".join(map(str, cells)) + " |")
    print()


def judged(figures: Iterable[Figure]) -> dict[str, bool]:
    lines, targets = [], {}
    for name, value, bound, target in figures:
        met = targets[name] = (operator.ge if bound == "at least" else operator.le)(value, target)
        lines.append([name, f"{value:.3g}", f"{bound} {target:g}", "met" if met else "**missed**"])
    table(["figure", "measured", "target", ""], lines)
    return targets


def microseconds(value: float) -> str:
    return f"{value:.{2 if value < 100 else 0}f}"


def speedups(rows: list[Row], *keys: str) -> None:
    print(f"{rows[0]['device_model']}\n")
    table(
        [*keys, "density", "kernel µs", "dense µs", "speedup", "speedup x density"],
        (
            [
                *(row[key] for key in keys),
                f"{1 - row['sparsity']:.3f}",
                microseconds(row["time_us"]),
                microseconds(row["baseline_time_us"]),
                f"{row['speedup']:.2f} ± {row['speedup_ci']:.2f}" + " (noisy)" * row["noisy"],
                f"{row['speedup'] * (1 - row['sparsity']):.2f}",
            ]
            for row in rows
        ),
    )


def main_job() -> dict[str, bool]:
    times = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            times.append([sweep(folder, *MAIN_JOB)[1] for _ in range(2)])
    first, second = zip(*times, strict=True)
    runs = {"empty cache": first, "second time": second}
    table(["run", "seconds"], ([k, ", ".join(f"{t:.1f}" for t in v)] for k, v in runs.items()))
    return {"empty cache: at most 15 s": max(first) <= 15, "again: at most 6 s": max(second) <= 6}


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[None]:
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def busy() -> dict[str, bool]:
    """20 points beside busy loops, each against its idle speedup on as many threads."""
    sizes = "seq_len=256,384,512,768,1024"
    points = "device=cpu", "plan=tiles", "op=sddmm,spmm", "mask=stride,fixed", sizes
    loaded = {}
    for loops in (1, 4):
        with busy_loops(loops):
            loaded[loops] = [row for row in fresh_sweep(*points) if row["speedup"]]
    threads = {row["threads"] for rows in loaded.values() for row in rows}
    idle = {count: fresh_sweep(*points, f"measure.threads={count}") for count in threads}
    changes = {
        loops: [row["speedup"] / idle[row["threads"]][row["point"]]["speedup"] - 1 for row in rows]
        for loops, rows in loaded.items()
    }
    table(
        ["busy loops", "points with a speedup", "their threads", "against the idle speedup"],
        (
            [
                loops,
                f"{len(own)} of 20",
                ", ".join(map(str, sorted({row["threads"] for row in loaded[loops]}))),
                f"{min(own):+.0%} to {max(own):+.0%}" if own else "",
            ]
            for loops, own in changes.items()
        ),
    )
    return {
        "every speedup within 25%": all(abs(c) <= 0.25 for own in changes.values() for c in own),
        "beside one loop, all have one": len(changes[1]) == 20,
    }


def gpu() -> dict[str, bool]:
    """The main job's shape, and the timer."""
    (stride,) = fresh_sweep("device=cuda", "heads=32", "seq_len=4096", "plan=tiles", "block=64")
    small = fresh_sweep("device=cuda", "seq_len=128,256,512,1024,2048", "measure.timer=auto,events")
    speedups([row for row in small if row["measure.timer"] == "auto"], "seq_len")

    compared = [(row, profiled_cublas_us(row["heads"], row["seq_len"])) for row in (*small, stride)]
    table(
        ["heads", "seq_len", "timer", "our cuBLAS µs", "torch profiler µs", "difference"],
        (
            [
                *(row[key] for key in ("heads", "seq_len", "timer")),
                f"{row['baseline_time_us']:.2f}",
                f"{us:.2f}",
                f"{row['baseline_time_us'] / us - 1:+.1%}",
            ]
            for row, us in compared
        ),
    )
    worst = max(
        abs(row["baseline_time_us"] / us - 1)
        for row, us in compared
        if row.get("measure.timer") != "events"
    )
    return {"cuBLAS within 5% of the profiler": worst <= 0.05}


def plans(*overrides: str) -> dict[str, bool]:
    """All plans side by side, on some of the points of experiments/split_merge.yaml."""
    rows = fresh_sweep("+experiment=split_merge", *overrides)
    points: dict[tuple[str, int], dict[str, Row]] = {}
    for row in rows:
        points.setdefault((row["mask"], row["seq_len"]), {})[row["plan"]] = row
    names = list(dict.fromkeys(row["plan"] for row in rows))
    print(f"{rows[0]['device_model']}\n")
    table(
        ["mask", "seq_len", *(f"{name} µs" for name in names), "cubes: boxes", "merged: boxes"],
        (
            [*key, *(microseconds(row["time_us"]) for row in own.values())]
            + [own[name]["boxes"] for name in ("cubes", "merged")]
            for key, own in points.items()
        ),
    )

    def never_slower(plan: str, other: str) -> bool:
        pairs = ((own[plan], own[other]) for own in points.values())
        return all(
            a["time_us"] - a["time_ci_us"] <= b["time_us"] + b["time_ci_us"] for a, b in pairs
        )

    return {
        "merged is never slower than cubes": never_slower("merged", "cubes"),
        "auto is never slower than dense": never_slower("auto", "dense"),
    }


def cpu_plans() -> dict[str, bool]:
    return plans("device=cpu", "measure.threads=1", "seq_len=128,512,1920")


def gpu_plans() -> dict[str, bool]:
    launches = fresh_sweep("device=cuda", "seq_len=512", "plan=cubes", "measure.timer=auto,events")
    speedups(launches, "timer", "boxes")
    return plans("device=cuda", "seq_len=128,512,1920")


def profiled_cublas_us(heads: int, seq_len: int, calls: int = 100) -> float:
    """The mean device time of a dense call with a cold L2. It shares no code with the harness."""
    import torch

    w, i = torch.randn(2, heads, seq_len, 64, dtype=torch.float16, device="cuda")
    out = w @ i.mT
    flush = torch.empty(100 * 2**20, dtype=torch.int8, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            flush.zero_()
            torch.matmul(w, i.mT, out=out)
            torch.cuda.synchronize()
    kernels = [e for e in profile.key_averages() if "FillFunctor" not in e.key]
    return float(sum(event.device_time_total for event in kernels) / calls)


def run_suite(description: str | None, suites: dict[str, Callable[[], dict[str, bool]]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("suite", choices=suites)
    finish(suites[parser.parse_args().suite]())


def finish(targets: dict[str, bool]) -> None:
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    on_cpu = {"main-job": main_job, "busy": busy, "cpu-plans": cpu_plans}
    run_suite(__doc__, on_cpu | {"gpu": gpu, "gpu-plans": gpu_plans})
