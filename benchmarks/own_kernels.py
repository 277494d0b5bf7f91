"""Measures the figures of docs/performance.md on `orchestrator.tune`.

    .venv/bin/python benchmarks/own_kernels.py peer [--tables FOLDER] | latency | sizes

`peer` needs a GPU and the package kernel-tuner, and `sizes` a GPU. It prints Markdown tables, and
exits with 1 if a target is missed. Let nothing else run meanwhile.
"""

import argparse
import importlib
import itertools
import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import signal
from sweeps import RUN, finish, microseconds, table

Config = dict[str, int]
_EXAMPLES = RUN.parent / "examples/tune"


@dataclass(frozen=True)
class Case:
    """A CUDA kernel whose thread blocks cover a square output with tiles."""

    path: Path
    n: int
    space: dict[str, list[int]]
    restriction: str  # Kernel Tuner takes it as a text.
    shared_bytes: str = "0"

    def configs(self) -> list[Config]:
        combinations = itertools.product(*self.space.values())
        configs = (dict(zip(self.space, values, strict=True)) for values in combinations)
        return list(filter(_function(self.restriction), configs))

    def arrays(self) -> tuple[dict[str, Any], np.ndarray]:
        """The arguments, and the right output."""
        rng, n, is_stencil = np.random.default_rng(0), self.n, self.path.stem == "stencil"
        sides = (n + 8, 9) if is_stencil else (n, n)
        a, b = (rng.standard_normal((side, side), dtype=np.float32) for side in sides)
        wide = a.astype(float), b.astype(float)
        answer = signal.correlate(*wide, "valid") if is_stencil else wide[0] @ wide[1]
        args = {"a": a, "b": b, "out": np.zeros((n, n), np.float32), "n": np.int32(n)}
        return args, answer.astype(np.float32)


def _function(expression: str) -> Callable[[Config], Any]:
    return lambda config: eval(expression, dict(config))


_PATCH_BYTES = "4 * (BLOCK_X * TILE_X + 8) * (BLOCK_Y * TILE_Y + 8)"
# Kernel Tuner grants no kernel more than 48 KiB of shared memory.
_CASES = {
    "stencil": Case(
        _EXAMPLES / "stencil.cu",
        4096,
        {"BLOCK_X": [16, 32, 64, 128, 256], "BLOCK_Y": [1, 2, 4, 8, 16]}
        | {"TILE_X": [1, 2, 3, 4], "TILE_Y": [1, 2, 4, 8, 16]},
        f"BLOCK_X * BLOCK_Y <= 1024 and {_PATCH_BYTES} <= 49152",
        _PATCH_BYTES,
    ),
    "sgemm": Case(
        Path(__file__).with_name("sgemm.cu"),
        2048,
        {"BLOCK_X": [8, 16, 32], "BLOCK_Y": [4, 8, 16, 32]}
        | {"TILE_X": [1, 2, 4, 8], "TILE_Y": [1, 2, 4, 8], "DEPTH": [8, 32]},
        "BLOCK_X * BLOCK_Y >= 64 and BLOCK_X * BLOCK_Y <= 512 "
        "and 4 * (BLOCK_X * TILE_X + BLOCK_Y * TILE_Y) * DEPTH <= 49152",
    ),
}


def _tuned(case: Case, args: dict[str, Any], answer: np.ndarray, **keys: Any) -> Any:
    import orchestrator

    def grid(c: Config) -> list[int]:
        return [-(-c["n"] // (c[f"BLOCK_{axis}"] * c[f"TILE_{axis}"])) for axis in "XY"]

    keys = {"space": case.space, "allows": _function(case.restriction), **keys}
    return orchestrator.tune(
        case.path,
        args=args,
        outputs=["out"],
        grid=grid,
        block=lambda BLOCK_X, BLOCK_Y: (BLOCK_X, BLOCK_Y),
        shared_memory=_function(case.shared_bytes),
        reference=lambda: answer,
        **keys,
    )


def _run(tuner: str, name: str) -> tuple[float, Config, list[tuple[Config, float | None]]]:
    """In a new process with empty caches. The time runs from the import to the result."""
    case = _CASES[name]
    args, answer = case.arrays()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= dict.fromkeys(("CUDA_CACHE_PATH", "CUPY_CACHE_DIR"), folder)
        os.chdir(folder)
        if tuner.endswith("on the GPU"):  # Its context makes the harness probe for other work.
            args["a"] = importlib.import_module("torch").from_numpy(args["a"]).cuda()
        started = time.perf_counter()
        if tuner.startswith("kernelsweep"):
            tuning = _tuned(case, args, answer)
            best, seconds = tuning.best, time.perf_counter() - started
            rows = tuning.trials.to_dict("records")
            found = {tuple(row[key] for key in case.space): row["screening_us"] for row in rows}
            times = ((config, found[tuple(config.values())]) for config in case.configs())
            return seconds, best, [(config, us if us > 0 else None) for config, us in times]
        _, backend, checks = tuner.split(", ")
        results, _ = importlib.import_module("kernel_tuner").tune_kernel(
            case.path.stem,
            case.path.read_text(),
            (case.n, case.n),
            list(args.values()),
            case.space,
            grid_div_x=["BLOCK_X", "TILE_X"],
            grid_div_y=["BLOCK_Y", "TILE_Y"],
            block_size_names=["BLOCK_X", "BLOCK_Y"],
            restrictions=[case.restriction],
            smem_args={"size": _function(case.shared_bytes)},
            answer=[None, None, answer, None] if checks == "checked" else None,
            atol=0.01,
            lang=backend,
            quiet=True,
        )
        seconds = time.perf_counter() - started
    timed = [row for row in results if isinstance(row.get("time"), float)]
    assert len(results) == len(case.configs())
    return seconds, {key: min(timed, key=lambda row: row["time"])[key] for key in case.space}, []


def _in_turns(name: str, winners: list[Config]) -> list[float]:
    """All of them reach one final."""
    case = _CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"tuning.finalists={len(winners) + 1}", "measure.min_samples=100"]
        trials = _tuned(
            case, *case.arrays(), space=winners, overrides=overrides, workdir=folder
        ).trials
    times = {
        tuple(row[key] for key in case.space): row["time_us"] for row in trials.to_dict("records")
    }
    return [times[tuple(winner[key] for key in case.space)] for winner in winners]


def _apart(function: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def peer(options: argparse.Namespace) -> dict[str, bool]:
    lines, targets = [], {}
    for name in options.kernels:
        tuners = ["kernelsweep"] * (options.runs - 1) + ["kernelsweep, from a tensor on the GPU"]
        tuners += [f"kernel-tuner, {how}" for how in options.peers]
        runs = []
        for tuner in tuners:
            runs.append(_apart(_run, tuner, name))
            print(name, tuner, *runs[-1][:2], file=sys.stderr, flush=True)
        if options.tables:
            Path(options.tables, f"{name}.json").write_text(json.dumps(runs[0][2]))
        times = _apart(_in_turns, name, [best for _, best, _ in runs])
        for tuner, (seconds, best, _), us in zip(tuners, runs, times, strict=True):
            winner = ", ".join(map(str, best.values()))
            lines.append([name, len(runs[0][2]), tuner, f"{seconds:.1f}", winner, microseconds(us)])
        ours, theirs = slice(options.runs), slice(options.runs, None)
        seconds = [run[0] for run in runs]
        factor = min(seconds[theirs], default=0) / max(seconds[ours])
        targets[f"{name}: 4x as fast as kernel-tuner at its fastest ({factor:.1f}x)"] = factor >= 4
        best_us = min(times[theirs], default=math.inf)
        targets[f"{name}: each winner within 2% of its best"] = max(times[ours]) <= 1.02 * best_us
    table(["kernel", "configurations", "tuner", "seconds", "winner", "its µs"], lines)
    return targets


# Runs the example, and prints the seconds of its call of `tune`, with our imports.
_TIMED = """
import runpy, sys, time, orchestrator
def timed(*args, **keys):
    started = time.perf_counter()
    from orchestrator.api.tuning import tune
    tuning = tune(*args, **keys)
    assert len(tuning.trials) == 12 and tuning.best and tuning.kernel
    print(time.perf_counter() - started, flush=True)
    return tuning
orchestrator.tune = timed
runpy.run_path(sys.argv[1])
"""


def latency(options: argparse.Namespace) -> dict[str, bool]:
    command, runs = [sys.executable, "-c", _TIMED, str(_EXAMPLES / "stats.py")], []
    for _ in range(options.runs):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(
                [float(subprocess.check_output(command, cwd=folder).split()[0]) for _ in "12"]
            )
    first, second = zip(*runs, strict=True)
    calls = {"first": first, "second, in a new process": second}
    table(["call", "seconds"], ([k, ", ".join(f"{s:.1f}" for s in v)] for k, v in calls.items()))
    return {"first call: 15 s": max(first) <= 15, "second call: 2 s": max(second) <= 2}


def sizes(options: argparse.Namespace) -> dict[str, bool]:
    """A portfolio from some sizes of RMSNorm, held against a sweep of those in between."""
    import orchestrator

    keys: dict[str, Any] = {"op": "custom", "op.path": RUN.parent / "examples/rmsnorm.py"}
    swept, others = [256, 1024, 4096, 16384], [512, 1536, 3072, 8192]
    with tempfile.TemporaryDirectory() as folder:
        found = []
        for columns in (swept, others):
            axis = "+op.cols=" + ",".join(map(str, columns))
            orchestrator.sweep(**keys, overrides=[axis], tuning="full", workdir=folder)
            found.append(orchestrator.portfolio(within=0.05, workdir=folder))
        chosen, held_out = found
        print(chosen, chosen.table.to_string(), "", sep="\n")
        all_configs, losses = held_out._sweep.configs, held_out._table.losses
        lost = [
            own[all_configs.index(chosen.config(cols=n))]
            for n, own in zip(others, losses, strict=True)
        ]
        table(["cols", *map(str, others)], [["loss", *(f"{loss:.1%}" for loss in lost)]])
    return {"within 5% at each swept size": chosen.table.loss.max() <= 0.05}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suites = {"peer": peer, "latency": latency, "sizes": sizes}
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--kernels", nargs="+", choices=_CASES, default=list(_CASES))
    peers = ["nvcuda, checked", "nvcuda, unchecked", "cupy, unchecked"]
    parser.add_argument("--peers", nargs="*", default=peers)
    parser.add_argument("--tables", help="a folder for the tables that benchmarks/replay.py takes")
    options = parser.parse_args()
    finish(suites[options.suite](options))


if __name__ == "__main__":
    main()
