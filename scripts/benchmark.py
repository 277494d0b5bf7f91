"""Measures the figures of docs/performance.md, through the command that users run.

    .venv/bin/python scripts/benchmark.py main-job | cpu | gpu | cpu-plans | gpu-plans | attention

It prints Markdown tables, and exits with 1 if a target is missed. Let nothing else run meanwhile.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

RUN = Path(__file__).resolve().parents[1] / "run.py"
MAIN_JOB = ("seq_len=128,256,512",)
Row = dict[str, Any]


def sweep(folder: str, *overrides: str, check: bool = True) -> tuple[list[Row], float]:
    """The rows of a sweep, and its wall time."""
    command = [sys.executable, str(RUN), "-m", *overrides, "hydra.sweep.dir=out"]
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, stdout=sys.stderr, check=check)
    seconds = time.perf_counter() - started
    lines = Path(folder, "out", "results.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines], seconds


def fresh_sweep(*overrides: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        return sweep(folder, *overrides)[0]


def table(headers: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    for cells in (headers, ["---"] * len(headers), *lines):
        print("| " + " | ".join(map(str, cells)) + " |")
    print()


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
            times.append([sweep(folder, *MAIN_JOB, "device=cpu")[1] for _ in range(2)])
    first, second = zip(*times, strict=True)
    runs = {"empty cache": first, "second time": second}
    table(["run", "seconds"], ([k, ", ".join(f"{t:.1f}" for t in v)] for k, v in runs.items()))
    return {"empty cache: at most 30 s": max(first) <= 30, "again: at most 6 s": max(second) <= 6}


def cpu() -> dict[str, bool]:
    axes = ("measure.threads=null,1", "mask=stride,fixed", "seq_len=512,1024,2048")
    rows = fresh_sweep("device=cpu", "measure.max_time=8", *axes)
    speedups(rows, "threads", "mask", "seq_len")
    worst = min((row["speedup"] - row["speedup_ci"]) * (1 - row["sparsity"]) for row in rows)
    return {f"speedup at least 0.75 / density (lowest interval's end: {worst:.2f})": worst >= 0.75}


def attention() -> dict[str, bool]:
    """On a CPU. The baseline is torch's SDPA where torch is installed."""
    one_thread = ("device=cpu", "measure.threads=1", "measure.max_time=8", "plan=tiles")
    rows = fresh_sweep("op=attention", *one_thread, "mask=stride,fixed,causal", "seq_len=512,2048")
    speedups(rows, "mask", "seq_len")
    return {"faster than the dense library": min(row["speedup"] for row in rows) > 1}


def gpu() -> dict[str, bool]:
    large = ("device=cuda", "heads=32", "seq_len=4096")
    rows = fresh_sweep(*large, "plan=tiles", "mask=stride,fixed,random", "block=16,32,64")
    speedups(rows, "mask", "block")
    stride = next(row for row in rows if (row["mask"], row["block"]) == ("stride", 64))
    fine = [row["speedup"] for row in rows if row["block"] == 16 and row["mask"] != "random"]
    others = fresh_sweep(*large, "plan=tiles", "block=64", "dtype=bfloat16,float32")
    speedups(others, "dtype")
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
    return {
        "stride, block 64: at least 1.5x cuBLAS": stride["speedup"] >= 1.5,
        "stride and fixed, block 16: at least 1.5x cuBLAS": min(fine) >= 1.5,
        "cuBLAS within 5% of the profiler": worst <= 0.05,
    }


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


def spmm(*overrides: str) -> None:
    rows = fresh_sweep(
        "op=spmm", "heads=1", "mask=random", "mask.sparsity=0.5,0.75,0.9", *overrides
    )
    speedups(rows, "block", "mask.sparsity")


def cpu_plans() -> dict[str, bool]:
    one_thread = ("device=cpu", "measure.threads=1")
    spmm(*one_thread, "seq_len=1024", "head_dim=1024", "block=16,64")
    return plans(*one_thread, "seq_len=128,512,1920")


def gpu_plans() -> dict[str, bool]:
    spmm("device=cuda", "seq_len=4096", "head_dim=4096", "block=16,32,64,128", "plan=tiles")
    with tempfile.TemporaryDirectory() as folder:
        i, j = np.random.default_rng(0).permuted([range(256)] * 2, axis=1)
        offsets = i[:, None] - j
        np.save(f"{folder}/shuffled.npy", (abs(offsets) < 4) | (j == 0) | (offsets % 4 == 0))
        file = ("mask=file", "mask.path=shuffled.npy", "mask.unit=block")
        rows, _ = sweep(folder, "device=cuda", "heads=32", "plan=tiles", *file)
    speedups(rows, "mask.path")
    launches = fresh_sweep("device=cuda", "seq_len=512", "plan=cubes", "measure.timer=auto,events")
    speedups(launches, "timer", "boxes")
    shuffled = {"shuffled stride, block 16: at least 1.5x cuBLAS": rows[0]["speedup"] >= 1.5}
    return shuffled | plans("device=cuda", "seq_len=128,512,1920")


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


def main() -> None:
    suites = {"main-job": main_job, "cpu": cpu, "gpu": gpu}
    suites |= {"cpu-plans": cpu_plans, "gpu-plans": gpu_plans, "attention": attention}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    finish(suites[parser.parse_args().suite]())


def finish(targets: dict[str, bool]) -> None:
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    main()
