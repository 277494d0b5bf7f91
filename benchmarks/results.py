"""Measures what comes after a sweep: comparing two, a large report, and calling a kernel.

    .venv/bin/python benchmarks/results.py twins | planted | report | calls [--device cuda]

It prints Markdown tables, and exits with 1 if a target is missed. Let nothing else run meanwhile.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sweeps import RUN, finish, sweep, table

import orchestrator
from orchestrator.runtime.hosts import CpuHost
from orchestrator.runtime.launcher import bound_call

_TWINS = {
    "cpu": "op=sddmm,spmm mask=stride,fixed,window seq_len=256,512,1024 measure.threads=1",
    "cuda": "op=sddmm,spmm mask=stride,fixed,window seq_len=256,1024,4096 backend=tvm,triton",
}
_REPEATS = 4
_TURNS = 100
_LARGE_SWEEP: dict[str, list[Any]] = {
    "backend": ["tvm", "triton"],
    "block": [8, 16, 32, 64, 128],
    "seq_len": [2**power for power in range(6, 16)],
    "heads": [*range(1, 11)],
    "mask.sparsity": [tenths / 10 for tenths in range(10)],
}


def compared(folder: str, a: str, b: str) -> tuple[int, dict[str, Any]]:
    command = [sys.executable, str(RUN), "compare", a, b, "--format=json"]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False)
    return done.returncode, json.loads(done.stdout)


def twins(device: str) -> dict[str, bool]:
    """One sweep several times, and each against every later one."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(_REPEATS):
            keys = f"device={device}", "plan=tiles", "cache=refresh", *_TWINS[device].split()
            rows, _ = sweep(folder, *keys)
            Path(folder, "out").rename(Path(folder, str(number)))
        pairs = itertools.combinations(map(str, range(_REPEATS)), 2)
        found = {" and ".join(pair): compared(folder, *pair) for pair in pairs}
    print(f"{rows[0]['device_model']}\n")
    words = "same", "ambiguous", "faster", "slower"
    table(
        ["runs", "noise", *words, "exit code"],
        (
            [name, f"{one['noise']:.1%}", *(one["counts"][word] for word in words), code]
            for name, (code, one) in found.items()
        ),
    )
    total = sum((Counter(one["counts"]) for _, one in found.values()), Counter[str]())
    alarms = total["faster"] + total["slower"]
    return {f"under 5% false alarms ({alarms} of {total.total()})": alarms < 0.05 * total.total()}


def planted(device: str) -> dict[str, bool]:
    """From 4096 columns on, a twin of the example kernel does a tenth of its rows twice."""
    good = (RUN.parent / "examples/rmsnorm.py").read_text()
    slow = good.replace("tl.program_id(0).to(", "(tl.program_id(0) % tl.cdiv(rows, ROWS)).to(")
    slow = slow.replace("def grid(rows, ROWS):", "def grid(rows, cols, ROWS):")
    slow = slow.replace("(triton.cdiv(rows, ROWS),)", "(rows + rows // 10 * (cols >= 4096),)")
    with tempfile.TemporaryDirectory() as folder:
        for source in (good, slow):
            Path(folder, "norm.py").write_text(source)
            sizes = "+op.rows=16384,32768", "+op.cols=1024,2048,4096,8192"
            rows, _ = sweep(folder, f"device={device}", "op=custom", "op.path=norm.py", *sizes)
        subprocess.run([sys.executable, RUN, "compare", "latest~1", "latest"], cwd=folder)
        code, found = compared(folder, "latest~1", "latest")
    caught = [point["regression"] for point in found["points"]]
    return {
        "just the planted points are regressions": caught == [r["op.cols"] >= 4096 for r in rows],
        "the exit code is 1": code == 1,
    }


def _made_up(real: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Copies of one real row, with times that fall with the sparsity."""
    rng = np.random.default_rng(0)
    for number, values in enumerate(itertools.product(*_LARGE_SWEEP.values())):
        point = dict(zip(_LARGE_SWEEP, values, strict=True))
        dense = point["heads"] * point["seq_len"] ** 2 / 1e3
        share = (
            (0.1 + 1 - point["mask.sparsity"]) * (1 + 16 / point["block"]) * rng.uniform(0.8, 1.2)
        )
        name = " ".join(f"{key}={value}" for key, value in point.items())
        row = real | point | {"point": number, "name": name, "sparsity": point["mask.sparsity"]}
        row |= {"op.heads": point["heads"]} | dict.fromkeys(("op.m", "op.n"), point["seq_len"])
        row |= dict.fromkeys(("op.block_m", "op.block_n"), point["block"])
        row |= {"time_us": dense * share, "time_ci_us": dense * share / 50, "speedup": 1 / share}
        row |= {"baseline_time_us": dense, "baseline_ci_us": dense / 50, "speedup_ci": 0.03 / share}
        yield row | {"tflops": rng.uniform(1, 9), "gbps": rng.uniform(10, 90)}


def report(device: str) -> dict[str, bool]:
    """The whole command, on 10,000 made-up points."""
    with tempfile.TemporaryDirectory() as folder:
        keys = f"device={device}", "mask=random", "measure.threads=1", "cluster=none"
        (real,), _ = sweep(folder, *keys)
        lines = [json.dumps(row) + "\n" for row in _made_up(real)]
        Path(folder, "out", "results.jsonl").write_text("".join(lines))
        before, started = os.times(), time.perf_counter()
        command = [sys.executable, str(RUN), "report", "out"]
        subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True)
        wall, after = time.perf_counter() - started, os.times()
        figures = len(list(Path(folder, "out/report/figures").glob("*.pdf")))
        size = Path(folder, "out/report/report.html").stat().st_size / 1e6
    cpu = (
        after.children_user + after.children_system - before.children_user - before.children_system
    )
    table(
        ["made-up points", "wall s", "CPU s", "figures", "page, MB"],
        [[f"{len(lines):,}", f"{wall:.1f}", f"{cpu:.1f}", figures, f"{size:.1f}"]],
    )
    return {"the report takes at most 20 s": wall <= 20}


def _host_us(calls: dict[str, Callable[[], object]], wait: Callable[[], object]) -> list[float]:
    """The median of turns, in each of which a GPU's queue has room for all launches."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_TURNS):
        for name, call in calls.items():
            wait()
            started = time.perf_counter()
            for _ in range(100):
                call()
            turns[name].append((time.perf_counter() - started) * 1e4)
    return [float(np.median(times)) for times in turns.values()]


def calls(device: str) -> dict[str, bool]:
    """The bare launch has its arrays bound and its output allocated, as in the harness."""
    import torch

    dtype = torch.float32 if device == "cpu" else torch.float16
    tensors = [torch.randn(2, 32, 16, dtype=dtype, device=device) for _ in range(2)]
    kinds: dict[str, Any] = {"torch": tensors}
    if device == "cpu":
        kinds["NumPy"] = [CpuHost().copy(tensor.numpy()) for tensor in tensors]
    lines, added = [], []
    with tempfile.TemporaryDirectory() as folder:
        tuned = orchestrator.tuned(workdir=folder, tuning="none", overrides=["measure.threads=1"])
        for kind, arrays in kinds.items():
            kernel = tuned.kernel(*arrays)
            package, out = kernel._package, kernel(*arrays)
            host = kernel._on(0).host
            buffers = {name: host.upload(table) for name, table in package.tables.items()}
            buffers |= {n: host.adopt(x, n) for n, x in zip("WIO", (*arrays, out), strict=True)}
            ways: dict[str, Callable[[], object]] = {
                "bare": bound_call(package.signature.runtime.kind, package.build, device, buffers),
                "load": partial(kernel, *arrays),
                "tuned": partial(tuned, *arrays),
            }
            times = _host_us(ways, torch.cuda.synchronize if device == "cuda" else lambda: None)
            added.append(times[2] - times[0])
            lines.append([kind, *(f"{us:.1f}" for us in (*times, added[-1]))])
    print(f"{package.signature.device.model}\n")
    table(["arrays", "bare launch, µs", "load, µs", "tuned, µs", "tuned adds, µs"], lines)
    return {"tuned adds under 20 µs": max(added) < 20}


def main() -> None:
    suites = {"twins": twins, "planted": planted, "report": report, "calls": calls}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    finish(suites[options.suite](options.device))


if __name__ == "__main__":
    main()
