"""Made-up results."""

import itertools
import json

from orchestrator.engine.result import FIGURES

BASE = dict.fromkeys(FIGURES) | {"op": "sddmm", "mask": "random", "seq_len": 64, "block": 16}
BASE |= {"backend": "tvm", "dtype": "float32", "device": "cuda", "device_model": "a $ chip"}
BASE |= {"status": "ok", "error": None, "note": None, "noisy": False, "run_id": None}
BASE |= {"baseline": "library", "samples": 20, "builds": 1, "tflops": 1.0, "gbps": 9.0}
NO_BASELINE = dict.fromkeys(("baseline_time_us", "baseline_ci_us", "speedup", "speedup_ci"))


def timed(time, baseline=9.0, reach=0.001):
    figures = {"time_us": time, "time_ci_us": reach * time, "speedup": baseline / time}
    figures |= {"baseline_time_us": baseline, "baseline_ci_us": reach * baseline}
    return figures | {"speedup_ci": 2 * reach * baseline / time}


def failed(status, error):
    return NO_BASELINE | {"time_us": None, "time_ci_us": None, "status": status, "error": error}


def rows_of(points, figures=lambda point: timed(5.0)):
    return [
        BASE
        | {"point": at, "name": " ".join(f"{k}={v}" for k, v in point.items() if v is not None)}
        | {"sparsity": point.get("mask.sparsity") or 0.0 if "mask.sparsity" in point else 0.5}
        | point
        | figures(point)
        for at, point in enumerate(points)
    ]


def grid(axes, *figures):
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return rows_of(points, *figures)


def written(folder, rows):
    folder.mkdir(exist_ok=True)
    (folder / "results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder)
