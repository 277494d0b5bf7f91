"""What the runs of a sweep and of a point hold."""

import dataclasses
import json
import statistics
from collections import Counter
from typing import Any

import yaml

from orchestrator.backends.base import Build
from orchestrator.errors import Failure, Status
from orchestrator.measure.records import Timing
from orchestrator.point import Point
from orchestrator.report.mask_picture import mask_png
from orchestrator.report.tables import ResultFiles
from orchestrator.result import FIGURES, Result, Row, flattened
from orchestrator.store.store import Store

# These say where and how patiently a point ran, and not what it is.
_CIRCUMSTANCES = {"cluster", "cache", "workdir", "mlflow_experiment", "timeout"}
_MOST_NAMED_VALUES = 5


def identity(point: Point) -> dict[str, Any]:
    """The point's config as flat params, with each group's choice and the `auto`s settled."""
    request = point.request
    config = {key: value for key, value in request.config.items() if key not in _CIRCUMSTANCES}
    groups = {key: choice for key, choice in request.choices.items() if key in config}
    values = {key: value for key, value in flattened(config) if value is not None}
    values |= {f"op.{axis}": size for axis, size in request.fitted.items()}
    settled = {"device": point.device.kind, "dtype": point.dtype_used}
    return values | groups | request.mask_choices | settled


def point_params(result: Result, row: Row) -> dict[str, Any]:
    kernel = {f"kernel.{name}": value for name, value in result.verdict.winner.params.items()}
    known = {key: row[key] for key in ("seq_len", "heads", "device_model", "threads", "plan_used")}
    params = identity(result.point) | known | kernel
    return {key: value for key, value in params.items() if value is not None}


def point_metrics(result: Result, row: Row, build: Build | None) -> dict[str, float]:
    metrics = {name: row[name] for name in FIGURES if row[name] is not None}
    for resources in build.manifest.resources.values() if build else ():
        # Of several kernels, the hungriest.
        metrics |= {name: max(value, metrics.get(name, 0)) for name, value in resources.items()}
    return metrics


def point_tags(result: Result, row: Row) -> dict[str, Any]:
    device, winner = result.point.device, result.verdict.winner
    tags = {
        "status": row["status"],
        "error": row["error"],
        "note": row["note"],
        "noisy": str(row["noisy"]).lower(),
        "cached": str(row["cached"]).lower(),
        "timer": row["timer"],
        "host": winner.host,
        "measured_at": winner.taken_at,
        "device.arch": device.arch,
        **{f"version.{name}": version for name, version in device.versions.items()},
    }
    return {key: value for key, value in tags.items() if value}


def point_files(result: Result, build: Build | None, store: Store) -> dict[str, bytes]:
    point, verdict = result.point, result.verdict
    files = {
        "config.yaml": yaml.safe_dump(point.request.config, sort_keys=False).encode(),
        "device.json": _json(point.device),
    }
    groups = {role: group for group, role in point.request.op.roles.items()}
    for role, mask in point.problem.masks.items():
        files[f"{groups[role]}.png"] = mask_png(mask)
    for name, key in ({"plan": ""} | verdict.winner.pictures).items():
        if picture := store.picture(key or verdict.winner.candidate_key):
            files[f"{name}.png"] = picture
    sides = {"kernel": verdict.winner.outcome, "baseline": verdict.winner.baseline}
    if timings := {side: t for side, t in sides.items() if isinstance(t, Timing)}:
        files["samples.json"] = _json(timings)
    if failures := [f for f in sides.values() if isinstance(f, Failure)]:
        files["error.txt"] = f"{failures[0].message}\n\n{failures[0].log}".encode()
    if len(verdict.trials) > 1:
        files["trials.json"] = _json(verdict.trials)
    if build:
        files |= {f"kernel/{name}": content for name, content in build.files.items()}
        files["kernel/launch.json"] = _json(build.manifest)
    return files


def _json(value: object) -> bytes:
    return json.dumps(value, indent=1, default=dataclasses.asdict).encode()


def _axes(points: list[Point]) -> dict[str, list[str]]:
    return {
        key: list(dict.fromkeys(str(v) for p in points if (v := p.request.swept[key]) is not None))
        for key in points[0].request.swept
    }


def sweep_name(points: list[Point]) -> str:
    axes, choices = _axes(points), points[0].request.choices
    if not axes:
        return f"run {points[0].name}"
    words = [choices[key] for key in ("experiment", "op", "mask") if key in choices.keys() - axes]
    for key, values in axes.items():
        few = len(values) <= _MOST_NAMED_VALUES
        words.append(f"{key}={','.join(values) if few else f'{values[0]}..{values[-1]}'}")
    return " ".join(["sweep", *words])


def sweep_params(points: list[Point]) -> dict[str, Any]:
    """What all points share, and the values of what was swept."""
    shared = identity(points[0])
    for point in points[1:]:
        own = identity(point)
        shared = {key: value for key, value in shared.items() if own.get(key) == value}
    return shared | {f"swept.{key}": ",".join(values) for key, values in _axes(points).items()}


def sweep_metrics(rows: list[Row]) -> dict[str, float]:
    counts = Counter(row["status"] for row in rows)
    fine = counts[Status.OK] + counts[Status.UNSUPPORTED]
    metrics: dict[str, float] = {
        "points": len(rows),
        "points_ok": counts[Status.OK],
        "points_failed": len(rows) - fine,
    }
    if speedups := [row["speedup"] for row in rows if row["speedup"]]:
        metrics["speedup_geomean"] = statistics.geometric_mean(speedups)
    return metrics


def sweep_files(points: list[Point], results: ResultFiles) -> dict[str, bytes]:
    from orchestrator.report.plots import plots  # matplotlib is slow to import.

    figures = plots(results.rows, list(points[0].request.swept))
    return results.contents() | {f"plots/{name}": png for name, png in figures.items()}
