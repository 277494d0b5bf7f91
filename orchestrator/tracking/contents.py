"""What the runs of a sweep and of a point hold."""

import contextlib
import dataclasses
import hashlib
import json
import platform
import re
import shlex
import subprocess
from collections import Counter
from collections.abc import Iterable
from importlib import metadata
from typing import Any, NamedTuple

import yaml

from orchestrator.engine.point import Point
from orchestrator.engine.result import FIGURES, Row, Solution, flattened
from orchestrator.measure.records import Timing
from orchestrator.report.artifacts import Artifacts
from orchestrator.report.curves import is_number
from orchestrator.report.trials import progress
from orchestrator.runtime.build import Build
from orchestrator.tracking import records
from orchestrator.tracking.records import RunRecord
from orchestrator.util.caches import per_sweep
from orchestrator.util.devices import version
from orchestrator.util.environment import copy_of_environment
from orchestrator.util.errors import Failure, Status
from orchestrator.util.keys import PACKAGE, digest

# These say where and how patiently a point ran, and not what it is.
_CIRCUMSTANCES = {"cluster", "cache", "workdir", "mlflow_experiment", "timeout", "roofline"}
_MOST_NAMED_VALUES = 5
_SPEAKING = "op", "mask", "backend", "dtype"  # Their values need no key.
_SOURCE = re.compile(
    r"(^|/)(kernel(\.tvm)?\.py|kernel\.c(pp)?|call\.py|profiler\.\w+|(recipe|settings)\.json)$"
    r"|^source/|^function\.json$"
)
_UNSHOWN = ".c", ".cu", ".cpp", ".hip", ".ptx", ".s"
_MOST_PREVIEWS = 8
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


def point_mark(key: str, identity: dict[str, Any]) -> str:
    """Differs between two points that mustn't share a run."""
    return digest(key, identity)


def run_name(point: Point) -> str:
    """MLflow's charts show some 18 letters of it, so what varies comes first and in short.

    Where those may not suffice to tell two points apart, the point's number leads.
    """
    request = point.request
    swept = {key: value for key, value in request.swept.items() if value is not None}
    ends = Counter(key.rpartition(".")[2] for key in request.swept)
    words = []
    for key, value in swept.items():
        end = key.rpartition(".")[2]
        is_plain = key.startswith(("op.", "mask.")) and ends[end] == 1
        words.append(str(value) if key in _SPEAKING else f"{end if is_plain else key}={value}")
    if len(request.swept) > 1 or len("".join(words)) > 18:
        words.insert(0, f"#{point.index}")
    groups = [g for g in ("op", "mask")[: 2 if request.op.roles else 1] if g not in swept]
    shared = " ".join(request.op.kind if g == "op" else request.choices[g] for g in groups)
    return " ".join([*words, *[f"({shared})"] * bool(shared)]) if words else point.name


def sources_of(kernel: dict[str, bytes]) -> dict[str, bytes]:
    """Of a run's `kernel/`, what was written and not compiled."""
    return {name: content for name, content in kernel.items() if _SOURCE.search(name)}


def source_key(sources: dict[str, bytes]) -> str:
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in sources.items()}
    return digest(hashes)[:16] if sources else ""


class Description(NamedTuple):
    """What a point's run says of its config."""

    number: int
    key: str
    run_name: str
    identity: dict[str, Any]
    swept: dict[str, Any]
    config: dict[str, Any]


def described(point: Point) -> Description:
    swept, config = point.request.swept, point.request.config
    return Description(point.index, point.key, run_name(point), identity(point), swept, config)


def point_record(point: Description, artifacts: Artifacts, row: Row) -> RunRecord:
    solution, mark = artifacts.solution, point_mark(point.key, point.identity)
    own = {records.POINT: point.number, records.KEY: mark, records.NAME: row["name"]}
    if key := source_key(sources_of(artifacts.package)):
        own[records.SOURCE] = key
    own |= {records.VERDICT: solution.verdict.id} if solution.verdict.lasting else {}
    files = _point_files(point, solution) | artifacts.pictures | artifacts.trials
    return records.record(
        point.run_name,
        "FINISHED" if row["status"] in (Status.OK, Status.UNSUPPORTED) else "FAILED",
        params=_point_params(point, solution, row),
        tags=_common_tags() | _point_tags(solution, row) | own,
        metrics=_point_metrics(row, artifacts.build) | _swept_numbers(point.swept),
        series=progress(solution),
        files=files | _kernel_files(artifacts.package),
    )


@per_sweep
def _common_tags() -> dict[str, Any]:
    tags = {f"version.{n}": version(n) for n in ("kernelsweep", "ray", "hydra-core", "mlflow")}
    tags["version.python"] = platform.python_version()
    return {records.FORMAT_TAG: records.FORMAT, **tags, **_commit()}


def _point_params(point: Description, solution: Solution, row: Row) -> dict[str, Any]:
    kernel = {f"kernel.{name}": value for name, value in solution.verdict.winner.params.items()}
    settled = "seq_len", "heads", "device_model", "threads", "plan_used", "baseline_name"
    known = {key: row[key] for key in settled}
    params = point.identity | known | kernel
    return {key: value for key, value in params.items() if value is not None}


def _swept_numbers(swept: dict[str, Any]) -> dict[str, float]:
    """MLflow sorts and compares params as texts, so these are metrics too."""
    return {k: v for k, v in swept.items() if is_number(v) and k not in FIGURES and abs(v) < 1e300}


def _point_metrics(row: Row, build: Build | None) -> dict[str, float]:
    # MLflow's comparison opens on the first.
    metrics = {name: row[name] for name in ("speedup", *FIGURES) if row[name] is not None}
    for resources in build.manifest.resources.values() if build else ():
        # Of several kernels, the one that uses most.
        metrics |= {name: max(value, metrics.get(name, 0)) for name, value in resources.items()}
    return metrics


def _point_tags(solution: Solution, row: Row) -> dict[str, Any]:
    device, winner = solution.device, solution.verdict.winner
    tags = {
        "status": row["status"],
        "error": row["error"],
        "note": row["note"],
        "noisy": str(row["noisy"]).lower(),
        "disturbed": str(row["disturbed"]).lower(),
        "cached": str(row["cached"]).lower(),
        "sparse_baseline": str(row["sparse_baseline"]).lower(),
        "timer": row["timer"],
        "host": winner.host,
        "measured_at": winner.taken_at,
        "device.arch": device.arch,
        **{f"version.{name}": version for name, version in device.versions.items()},
    }
    return {key: value for key, value in tags.items() if value}


def _point_files(point: Description, solution: Solution) -> dict[str, bytes]:
    verdict = solution.verdict
    files = {
        "config.yaml": yaml.dump(point.config, Dumper=_Dumper, sort_keys=False).encode(),
        "device.json": _json(solution.device),
    }
    sides = {"kernel": verdict.winner.outcome, "baseline": verdict.winner.baseline}
    if timings := {side: t for side, t in sides.items() if isinstance(t, Timing)}:
        files["samples.json"] = _json(timings)
    if failures := [f for f in sides.values() if isinstance(f, Failure)]:
        files["error.txt"] = f"{failures[0].message}\n\n{failures[0].log}".encode()
    if len(verdict.trials) > 1:
        files["trials.json"] = _json(verdict.trials)
    return files


def _kernel_files(kernel: dict[str, bytes]) -> dict[str, bytes]:
    """With previews: MLflow shows a file by its ending, and knows none for C++ or assembly."""
    texts = {name: text for name, text in kernel.items() if name.endswith(_UNSHOWN)}
    few = texts if len(texts) <= _MOST_PREVIEWS else {}
    previews = {f"preview/{name}.txt": text for name, text in few.items() if len(text) < 2**20}
    return {f"kernel/{name}": content for name, content in kernel.items()} | previews


def _json(value: object) -> bytes:
    return json.dumps(value, indent=1, default=dataclasses.asdict).encode()


def axes_of(points: list[Point]) -> dict[str, list[str]]:
    return {
        key: list(dict.fromkeys(str(v) for p in points if (v := p.request.swept[key]) is not None))
        for key in points[0].request.swept
    }


def shared_params(
    identities: Iterable[dict[str, Any]], so_far: dict[str, Any] | None = None
) -> dict[str, Any]:
    """What all points have in common."""
    for own in identities:
        so_far = {k: v for k, v in (own if so_far is None else so_far).items() if own.get(k) == v}
    return so_far or {}


def opening_record(
    first: Point,
    axes: dict[str, list[str]],
    shared: dict[str, Any],
    arguments: list[str],
    tags: dict[str, str],
) -> RunRecord:
    swept = {records.SWEPT + key: ",".join(values) for key, values in axes.items()}
    every = _common_tags() | {"arguments": shlex.join(arguments)} | tags
    return records.record(_sweep_name(first, axes), "RUNNING", shared | swept, every)


def _sweep_name(first: Point, axes: dict[str, list[str]]) -> str:
    choices = first.request.choices
    if not axes:
        return f"run {first.name}"
    words = [choices[key] for key in ("experiment", "op", "mask") if key in choices.keys() - axes]
    words = [word for word in words if word != "none"]
    for key, values in axes.items():
        few = len(values) <= _MOST_NAMED_VALUES
        words.append(f"{key}={','.join(values) if few else f'{values[0]}..{values[-1]}'}")
    return " ".join(["sweep", *words])


def _commit() -> dict[str, str]:
    """From the checkout, or from pip's record of an install from git. A wheel has none."""
    if (PACKAGE.parent / ".git").exists():
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return {
                "mlflow.source.git.commit": _git("rev-parse", "HEAD"),
                "git.dirty": str(bool(_git("status", "--porcelain"))).lower(),
            }
    with contextlib.suppress(metadata.PackageNotFoundError, KeyError):
        origin = metadata.distribution("kernelsweep").read_text("direct_url.json") or "{}"
        return {"mlflow.source.git.commit": json.loads(origin)["vcs_info"]["commit_id"]}
    return {}


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(PACKAGE.parent), *arguments]
    variables = copy_of_environment()
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    return done.stdout.strip()
