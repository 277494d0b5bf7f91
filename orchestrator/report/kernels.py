"""The files that a back end hands over with a point's kernel."""

from orchestrator.backends.base import Build, Tried
from orchestrator.measure.records import Timing
from orchestrator.report.trials import searched
from orchestrator.result import Result
from orchestrator.store.store import Store
from orchestrator.tuning.base import Trial


def build_of(trial: Trial, store: Store) -> Build | None:
    build = store.build(trial.build_key) if trial.build_key else None
    return build if isinstance(build, Build) else None


def kernel_files(result: Result, build: Build | None, store: Store) -> dict[str, bytes]:
    """None for a kernel that failed. One that only had no device to run on has no time."""
    point, winner = result.point, result.verdict.winner
    ran = isinstance(winner.outcome, Timing)
    if not (ran or point.device.kind == "rocm") or not build:
        return {}
    trials = searched(result) or [winner]
    tried: Tried = ((own, trial.us) for trial in trials if (own := build_of(trial, store)))
    return point.request.backend.handover(point.problem, build, winner.us if ran else None, tried)
