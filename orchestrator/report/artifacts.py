"""The files that come with a point's result. They are made when they are first asked for."""

import functools

from orchestrator.backends.compiler import Compiler
from orchestrator.engine.result import Result
from orchestrator.export.standalone import Tried, standalone_files
from orchestrator.measure.records import Timing
from orchestrator.report.trials import searched, trial_files
from orchestrator.runtime.build import Build
from orchestrator.runtime.package import build_files, package_files
from orchestrator.search.steps import Trial
from orchestrator.store.store import Store


class Artifacts:
    """The trials and the kernel of one result, as files by their names."""

    def __init__(self, result: Result, store: Store) -> None:
        self.result, self._store = result, store

    @functools.cached_property
    def build(self) -> Build | None:
        return self._build_of(self.result.verdict.winner)

    @functools.cached_property
    def trials(self) -> dict[str, bytes]:
        return trial_files(self.result)

    @functools.cached_property
    def kernel(self) -> dict[str, bytes]:
        """The standalone files. Without a device, or on a busy one, it has no time."""
        point, winner = self.result.point, self.result.verdict.winner
        if not (winner.passed or point.device.kind == "rocm") or not self.build:
            return {}
        trials = searched(self.result) or [winner]
        tried: Tried = ((own, trial.us) for trial in trials if (own := self._build_of(trial)))
        time_us = winner.us if isinstance(winner.outcome, Timing) else None
        return standalone_files(point.problem, self.build, time_us, tried)

    @functools.cached_property
    def package(self) -> dict[str, bytes]:
        """The build and the standalone files, and for a checked kernel what it takes to call it."""
        if not self.build:
            return {}
        point, verdict = self.result.point, self.result.verdict
        files, backend = build_files(self.build) | self.kernel, point.request.backend
        plan = verdict.winner.passed and self._store.tables(verdict.winner.candidate_key)
        if plan and isinstance(backend, Compiler):
            runtime = backend.runtime(point.device)
            updates = verdict.winner.updates
            files |= package_files(point.problem, point.device, runtime, *plan, updates)
        return files

    def _build_of(self, trial: Trial) -> Build | None:
        build = self._store.build(trial.build_key) if trial.build_key else None
        return build if isinstance(build, Build) else None
