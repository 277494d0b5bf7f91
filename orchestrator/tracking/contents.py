"""What the runs of a sweep and of a point hold."""

import dataclasses
import functools
import json
import shlex
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import yaml

from orchestrator.backends.base import Build
from orchestrator.errors import Failure, Status
from orchestrator.keys import digest
from orchestrator.measure.records import Timing
from orchestrator.point import Point
from orchestrator.report.mask_picture import mask_png
from orchestrator.report.trials import progress
from orchestrator.result import FIGURES, Result, Row, flattened, succeeded
from orchestrator.store.store import Store
from orchestrator.tracking import letters
from orchestrator.tracking.letters import Letter
from orchestrator.tracking.provenance import provenance

# These say where and how patiently a point ran, and not what it is.
_CIRCUMSTANCES = {"cluster", "cache", "workdir", "mlflow_experiment", "timeout"}
_MOST_NAMED_VALUES = 5
_Dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


def identity(point: Point) -> dict[str, Any]:
    """The point's config as flat params, with each group's choice and the `auto`s settled."""
    request = point.request
    config = {key: value for key, value in request.config.items() if key not in _CIRCUMSTANCES}
    groups = {key: choice for key, choice in request.choices.items() if key in config}
    values = {key: value for key, value in flattened(config) if value is not None}
    values |= {f"op.{axis}": size for axis, size in request.fitted.items()}
    settled = {"device": point.device.kind, "dtype": point.dtype_used}
    return values | groups | request.mask_choices | settled


def point_mark(point: Point) -> str:
    """Differs between two points that mustn't share a run."""
    return digest(point.key, identity(point))


def point_letter(
    result: Result, row: Row, build: Build | None, files: dict[str, bytes], store: Store
) -> Letter:
    point, verdict = result.point, result.verdict
    own = {letters.POINT: point.index, letters.KEY: point_mark(point)}
    own |= {letters.VERDICT: verdict.id} if verdict.lasting else {}
    return letters.letter(
        point.name,
        "FINISHED" if row["status"] in (Status.OK, Status.UNSUPPORTED) else "FAILED",
        params=_point_params(result, row),
        tags=_common_tags() | _point_tags(result, row) | own,
        metrics=_point_metrics(row, build),
        series=progress(result),
        files=_point_files(result, build, store) | files,
    )


@functools.cache
def _common_tags() -> dict[str, Any]:
    return {letters.FORMAT_TAG: letters.FORMAT, **provenance()}


def _point_params(result: Result, row: Row) -> dict[str, Any]:
    kernel = {f"kernel.{name}": value for name, value in result.verdict.winner.params.items()}
    known = {key: row[key] for key in ("seq_len", "heads", "device_model", "threads", "plan_used")}
    params = identity(result.point) | known | kernel
    return {key: value for key, value in params.items() if value is not None}


def _point_metrics(row: Row, build: Build | None) -> dict[str, float]:
    metrics = {name: row[name] for name in FIGURES if row[name] is not None}
    for resources in build.manifest.resources.values() if build else ():
        # Of several kernels, the hungriest.
        metrics |= {name: max(value, metrics.get(name, 0)) for name, value in resources.items()}
    return metrics


def _point_tags(result: Result, row: Row) -> dict[str, Any]:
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


def _point_files(result: Result, build: Build | None, store: Store) -> dict[str, bytes]:
    point, verdict = result.point, result.verdict
    files = {
        "config.yaml": yaml.dump(point.request.config, Dumper=_Dumper, sort_keys=False).encode(),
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


def axes_of(points: list[Point]) -> dict[str, list[str]]:
    return {
        key: list(dict.fromkeys(str(v) for p in points if (v := p.request.swept[key]) is not None))
        for key in points[0].request.swept
    }


def shared_params(points: Iterable[Point], so_far: dict[str, Any] | None = None) -> dict[str, Any]:
    """What all points have in common."""
    for own in map(identity, points):
        so_far = {k: v for k, v in (own if so_far is None else so_far).items() if own.get(k) == v}
    return so_far or {}


def opening_letter(
    first: Point,
    axes: dict[str, list[str]],
    shared: dict[str, Any],
    arguments: list[str],
    tags: dict[str, str],
) -> Letter:
    swept = {f"swept.{key}": ",".join(values) for key, values in axes.items()}
    every = _common_tags() | {"arguments": shlex.join(arguments)} | tags
    return letters.letter(_sweep_name(first, axes), "RUNNING", shared | swept, every)


def _sweep_name(first: Point, axes: dict[str, list[str]]) -> str:
    choices = first.request.choices
    if not axes:
        return f"run {first.name}"
    words = [choices[key] for key in ("experiment", "op", "mask") if key in choices.keys() - axes]
    for key, values in axes.items():
        few = len(values) <= _MOST_NAMED_VALUES
        words.append(f"{key}={','.join(values) if few else f'{values[0]}..{values[-1]}'}")
    return " ".join(["sweep", *words])


@dataclass(frozen=True)
class Ending:
    """How a sweep has ended."""

    axes: list[str]
    shared: dict[str, Any]
    unfinished: int  # Points that the time didn't suffice for.
    best: Row | None  # Of a search.


def closing_letter(
    ending: Ending, rows: list[Row], timesheet: dict[str, Any], files: dict[str, bytes]
) -> Letter:
    from orchestrator.report.plots import plots  # matplotlib is slow to import.

    counts = Counter(row["status"] for row in rows)
    metrics: dict[str, float] = {
        "points": len(rows),
        "points_ok": counts[Status.OK],
        "points_failed": len(rows) - counts[Status.OK] - counts[Status.UNSUPPORTED],
    }
    if speedups := [row["speedup"] for row in rows if row["speedup"]]:
        metrics["speedup_geomean"] = statistics.geometric_mean(speedups)
    metrics |= {f"time.{k}": v for k, v in timesheet.items() if k.endswith("_s") and v is not None}
    best = ending.best
    return letters.letter(
        "",
        "KILLED" if ending.unfinished else "FINISHED" if succeeded(rows) else "FAILED",
        params=ending.shared,
        tags={"best_point": best["point"], "best": best["name"]} if best else {},
        metrics=metrics,
        files=files | {f"plots/{name}": png for name, png in plots(rows, ending.axes).items()},
    )
