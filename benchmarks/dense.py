"""Measures the figures of docs/performance.md on dense ops, profilers and expressions.

    .venv/bin/python benchmarks/dense.py cpu | gpu | expr-cpu | expr-gpu | metaschedule

It prints Markdown tables, and exits with 1 if a target is missed. Let nothing else run meanwhile.
"""

import ctypes
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from sweeps import RUN, Row, grid_sweep, microseconds, run_suite, sweep, table

from orchestrator.backends.base import Candidate
from orchestrator.backends.compiler import compiled
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.backends.tvm.expr import Scheduled
from orchestrator.masks.patterns import Absent
from orchestrator.measure import harness
from orchestrator.measure.records import MeasureSettings, Runnable, Timing
from orchestrator.ops.base import Problem
from orchestrator.ops.expr import Expr
from orchestrator.planning.planners import Layout, Plan, Tiles
from orchestrator.runtime.build import Build
from orchestrator.util import devices

_EXAMPLE = RUN.parent / "examples" / "conv_transpose.py"
_LARGE: dict[str, Any] = {"batch": 16, "channels": 256, "filters": 128}
_TRIALS = 64  # MetaSchedule by itself takes minutes for each round of so many.
_LAYOUTS = ["NN", "NT", "TN", "TT"]
_RESNET = {"op": "conv2d", "heads": 64, "seq_len": 56}  # 3 x 3, from 64 channels to 64.


def _case(row: Row) -> str:
    if row["op"] == "matmul":
        return f"matmul {row['op.m']}³ {row['op.layout']}"
    shape = row.get("op.shape") or [
        row[f"op.{key}"] for key in ("batch", "in_channels", "height", "width")
    ]
    return f"{row['op']} {' x '.join(map(str, shape))}"


def _report(rows: list[Row]) -> dict[str, Row]:
    """Returns the fastest of each case."""
    cases: dict[str, dict[str, Row]] = {}
    for row in rows:
        cases.setdefault(_case(row), {})[row["backend"]] = row
    best = {case: max(own.values(), key=lambda row: row["speedup"]) for case, own in cases.items()}
    backends = list(dict.fromkeys(row["backend"] for row in rows))
    print("{device_model}: {peak_tflops:.4g} TFLOP/s, {peak_gbps:.4g} GB/s\n".format_map(rows[0]))
    table(
        ["case", *(f"{name} µs" for name in backends), "library µs", "best speedup", "of roofline"],
        (
            [
                case,
                *(
                    microseconds(cases[case][b]["time_us"]) if b in cases[case] else ""
                    for b in backends
                ),
                microseconds(row["baseline_time_us"]),
                f"{row['speedup']:.2f} ± {row['speedup_ci']:.2f}",
                f"{row['roofline_share']:.0%}",
            ]
            for case, row in best.items()
        ),
    )
    return best


def cpu() -> dict[str, bool]:
    shapes = ["[256,512]", "[8192,64]", "[4096,1024]"]
    with tempfile.TemporaryDirectory() as folder:
        rows = grid_sweep(
            folder,
            ["device=cpu", "measure.max_time=8"],
            {"op": ["layernorm", "softmax"], "backend": ["tvm", "template"], "op.shape": shapes},
            {"op": "matmul", "heads": 1, "seq_len": 1024, "head_dim": 1024, "op.layout": _LAYOUTS},
            _RESNET | {"batch": 4},
        )
    _report(rows)
    row_ops, products = (
        min(row["speedup"] for row in rows if row["op"] in ops)
        for ops in (("layernorm", "softmax"), ("matmul",))
    )
    return {
        f"layernorm and softmax match torch (lowest: {row_ops:.2f}x)": row_ops >= 1,
        f"matmul reaches 80% of OpenBLAS (lowest: {products:.0%})": products >= 0.8,
    }


def gpu() -> dict[str, bool]:
    shapes, backends = ["[32768,4096]", "[262144,128]"], ["tvm", "triton", "template"]
    cube = {"op": "matmul", "heads": 1, "seq_len": 4096, "head_dim": 4096, "op.layout": _LAYOUTS}
    sddmm = {"op": "sddmm", "backend": "template", "heads": 32, "seq_len": 4096, "plan": "tiles"}
    with tempfile.TemporaryDirectory() as folder:
        rows = grid_sweep(
            folder,
            ["device=cuda"],
            {"op": ["layernorm", "softmax"], "backend": backends, "op.shape": shapes},
            cube | {"backend": backends[:2]},
            _RESNET | {"batch": 32},
            sddmm,
        )
        best = _report([row for row in rows if row["op"] != "sddmm"])
        profiled = [row for row in rows if row["backend"] == "template"]
        with multiprocessing.get_context("spawn").Pool() as pool:
            commands = pool.map(
                _built, [Path(folder, "out/kernels", str(r["point"])) for r in profiled]
            )
        own_us = [float(subprocess.check_output(c).split(b"TIME:")[1]) * 1e3 for c in commands]
    gaps = {}
    for row, us in zip(profiled, own_us, strict=True):
        gaps["sddmm" if row["op"] == "sddmm" else _case(row)] = (
            row["time_us"],
            us,
            us / row["time_us"] - 1,
        )
    table(
        ["template", "harness µs", "profiler µs", "difference"],
        ([case, f"{a:.1f}", f"{b:.1f}", f"{gap:+.1%}"] for case, (a, b, gap) in gaps.items()),
    )
    targets = {}
    for case in ("layernorm 32768 x 4096", "softmax 32768 x 4096"):
        copies = 1 / best[case]["roofline_share"]  # The roofline's copy has just these bytes.
        targets[f"{case}: at most 1.15 copies ({copies:.2f})"] = copies <= 1.15
        targets[f"{case}: the profiler agrees within 5%"] = abs(gaps[case][2]) <= 0.05
    products = [row for row in rows if row["op"] == "matmul"]
    for backend, least in {"tvm": 0.95, "triton": 0.85}.items():
        share = min(row["speedup"] for row in products if row["backend"] == backend)
        name = f"{backend}'s matmul reaches {least:.0%} of cuBLAS (lowest: {share:.0%})"
        targets[name] = share >= least
    return targets


def _built(folder: Path) -> list[str]:
    """By the profiler's first comment. Returns the command in its second."""
    build, run = (
        line.partition(":")[2] for line in (folder / "profiler.cu").read_text().splitlines()[:2]
    )
    subprocess.run(shlex.split(build), cwd=folder, check=True)
    return [str(folder / "profiler"), *run.split()[1:]]


def _example(folder: str, device: str, trials: int) -> tuple[Row, float]:
    """No trials give the default schedule."""
    sizes = _LARGE if device == "cuda" else {}
    keys = [f"batch={v}" if k == "batch" else f"+op.{k}={v}" for k, v in sizes.items()]
    keys += ["op=expr", f"op.path={_EXAMPLE}", f"device={device}", "dtype=float32"]
    (row,), seconds = sweep(
        folder, *keys, *["tuning=full", f"tuning.trials={trials}"] * bool(trials)
    )
    return row, seconds


def expression(device: str) -> dict[str, bool]:
    lines, times = [], []
    for name, trials in (("default", 0), ("tuned", 256 if device == "cuda" else 64)):
        with tempfile.TemporaryDirectory() as folder:
            row, seconds = _example(folder, device, trials)
        times.append(row["time_us"])
        us = (microseconds(row[key]) for key in ("time_us", "baseline_time_us"))
        lines.append([name, row["trials"], f"{seconds:.0f}", *us, f"{row['roofline_share']:.0%}"])
    table(["schedule", "trials", "seconds", "µs", "torch µs", "of roofline"], lines)
    return {"the tuned schedule is no slower than the default": times[1] <= 1.05 * times[0]}


def metaschedule() -> dict[str, bool]:
    """Ours, its export, MetaSchedule by itself, and then the two winners in turns."""
    device = next(iter(devices.probe().gpus.values()))
    with tempfile.TemporaryDirectory() as folder:
        tuned, seconds = _example(folder, "cuda", _TRIALS)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            error = pool.apply(_export_s_error, [Path(folder, "out/kernels/0"), device.arch])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        their_seconds, their_trials, theirs = pool.apply(_by_itself, [device])
    problem, backend = _problem(), Tvm()
    ours = compiled(backend.generate(problem, device, Tiles(), tuned["kernel_params"]))
    runnables = [Runnable(backend, Plan("", Layout.MATRIX), build) for build in (ours, theirs)]
    config = yaml.safe_load((RUN.parent / "conf/config.yaml").read_text())
    settings = MeasureSettings(**config["measure"] | {"min_samples": 100})
    outcomes = harness.measure(problem, device, settings, runnables).outcomes
    our_us, their_us = (o.median_us for o in outcomes if isinstance(o, Timing))
    table(
        ["tuner", "trials that ran", "seconds", "its winner's µs"],
        [
            ["kernelsweep", tuned["trials"], f"{seconds:.0f}", microseconds(our_us)],
            ["MetaSchedule alone", their_trials, f"{their_seconds:.0f}", microseconds(their_us)],
        ],
    )
    share = seconds / their_seconds
    return {
        f"the export builds with nvcc and is right (error: {error:.1g})": error <= 3e-5,
        f"at most half of MetaSchedule's time ({share:.0%})": share <= 0.5,
        "a winner within 2% of its winner, or better": our_us <= 1.02 * their_us,
    }


def _problem() -> Problem:
    sizes = dict.fromkeys(("seq_len", "heads", "head_dim"), 1) | _LARGE
    op = Expr.model_validate({"path": str(_EXAMPLE), **sizes})
    return op.problem(Absent(), "float32")


def _export_s_error(folder: Path, arch: str) -> float:
    """Of kernel.cu and launch.cu alone, against torch in float64."""
    import torch

    flags = [f"-arch={arch}", "-w", "-shared", "-Xcompiler=-fPIC"]
    subprocess.run(["nvcc", *flags, "launch.cu", "-o", "it.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "it.so"))
    x, w = (torch.randn(shape, device="cuda") for shape in _problem().op.input_shapes().values())
    expected = torch.conv_transpose2d(x.double(), w.double(), stride=2, padding=1)
    out = torch.full_like(expected, torch.nan, dtype=torch.float32)
    workspace = torch.empty(library.expr_workspace_bytes() + 1, dtype=torch.uint8, device="cuda")
    status = library.expr_launch(
        *(ctypes.c_void_p(t.data_ptr()) for t in (x, w, out, workspace)), None
    )
    torch.cuda.synchronize()
    return float((out - expected).norm() / expected.norm()) if status == 0 else 1.0


def _by_itself(device: devices.Device) -> tuple[float, int, Build]:
    """`tune_tir` with its defaults. Only that call counts, and builds may take over 30 s."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # It logs there.
    problem = _problem()
    import tvm
    from tvm.s_tir import meta_schedule as ms

    assert isinstance(problem.op, Expr)
    function = tvm.ir.load_json(problem.op.expression.function)
    target = tvm.target.Target("nvidia/nvidia-h100")
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        builder = ms.builder.LocalBuilder(max_workers=devices.usable_cpus(), timeout_sec=300)
        cores = devices.usable_cpus()
        database = ms.tune_tir(
            function, target, folder, _TRIALS, builder=builder, num_tuning_cores=cores, seed=1
        )
        seconds = time.perf_counter() - started
        ran = sum(float(r.run_secs[0]) < 1e9 for r in database.get_all_tuning_records())
        best = ms.tir_integration.compile_tir(database, function, target).mod["main"]
    recipe = Scheduled(tvm.ir.save_json(best), (*problem.op.input_shapes(), "O"), "", "")
    candidate = Tvm().generate(problem, device, Tiles(), {})
    own = Candidate(Tvm(), candidate.plan, "", {}, device.arch, candidate.toolchain, None, recipe)
    return seconds, ran, Tvm().compile(own)


def main() -> None:
    suites: dict[str, Callable[[], dict[str, bool]]] = {
        "cpu": cpu,
        "gpu": gpu,
        "expr-cpu": partial(expression, "cpu"),
        "expr-gpu": partial(expression, "cuda"),
        "metaschedule": metaschedule,
    }
    run_suite(__doc__, suites)


if __name__ == "__main__":
    main()
