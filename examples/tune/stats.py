"""Tunes a C kernel. It needs no GPU: python examples/tune/stats.py"""

from pathlib import Path

import numpy as np

import orchestrator

rows, cols = 512, 1000
x, other = np.random.default_rng(0).standard_normal((2, rows, cols), dtype=np.float32)
mean, peak = np.empty((2, rows), np.float32)


def reference(x):
    return {"mean": x.mean(1), "peak": x.max(1)}


tuning = orchestrator.tune(
    Path(__file__).with_name("stats.c"),
    args={"x": x, "mean": mean, "peak": peak, "rows": rows, "cols": cols},
    second={"x": other},  # For the check after timing.
    outputs=["mean", "peak"],
    space={"UNROLL": [1, 2, 4, 8, 16, 32], "THREADS": [1, 2]},
    reference=reference,
    baseline=reference,
)
print(tuning.trials[["UNROLL", "THREADS", "status", "time_us"]])
print(tuning)

tuning.kernel(x, mean, peak, rows, cols)
assert np.allclose(mean, x.mean(1), atol=1e-6)
