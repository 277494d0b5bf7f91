"""Measures how long the first call of `orchestrator.tuned` on a shape takes.

    .venv/bin/python benchmarks/latency.py [--device cuda]

It prints a Markdown table, and exits with 1 if a target is missed. Let nothing else run meanwhile.
"""

import argparse
import subprocess
import sys
import tempfile

from sweeps import finish, table

# Prints the seconds of a first call for each number of tokens. The first includes our imports.
_PROGRAM = """
import sys, time
device, tuning, *sizes = sys.argv[1:]
if device == "cuda":
    import torch
    make = lambda *shape: torch.randn(shape, dtype=torch.float16, device="cuda")
else:
    import numpy
    make = lambda *shape: numpy.ones(shape, numpy.float32)
for tokens in map(int, sizes):
    array, started = make(8, tokens, 64), time.perf_counter()
    import orchestrator
    orchestrator.tuned(op="sddmm", mask="stride", tuning=tuning)(array, array)
    print(time.perf_counter() - started)
"""
_MOST_S = {
    "new shape, new process": 8,
    "new shape, warm process": 2,
    "cached shape, new process": 1,
    "cached shape, warm process": 1,
}


def first_calls(device: str, tuning: str) -> list[float]:
    """In the order of `_MOST_S`."""
    command = [sys.executable, "-c", _PROGRAM, device, tuning, "256", "384"]
    with tempfile.TemporaryDirectory() as folder:
        runs = [
            subprocess.run(command, cwd=folder, capture_output=True, check=True) for _ in range(2)
        ]
    return [float(word) for run in runs for word in run.stdout.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    columns = {
        tuning: list(
            zip(*(first_calls(options.device, tuning) for _ in range(options.runs)), strict=True)
        )
        for tuning in ("partial", "none")
    }
    table(
        ["first call", *(f"tuning={tuning}, s" for tuning in columns)],
        (
            [case, *(", ".join(f"{s:.1f}" for s in column[at]) for column in columns.values())]
            for at, case in enumerate(_MOST_S)
        ),
    )
    usual = zip(_MOST_S.items(), columns["partial"], strict=True)
    finish({f"{case}: at most {most} s": max(times) <= most for (case, most), times in usual})


if __name__ == "__main__":
    main()
