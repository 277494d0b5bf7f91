"""The files that come with a point's result. They are made when they are first asked for."""

import functools

from orchestrator.backends.base import Build, Tried
from orchestrator.export.package import build_files, package_files
from orchestrator.measure.records import Timing
from orchestrator.report.trials import searched, trial_files
from orchestrator.result import Result
from orchestrator.store.store import Store
from orchestrator.tuning.base import Trial


class Papers:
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
        """What the back end hands over. Without a device, or on a busy one, it has no time."""
        point, winner = self.result.point, self.result.verdict.winner
        if not (winner.passed or point.device.kind == "rocm") or not self.build:
            return {}
        trials = searched(self.result) or [winner]
        tried: Tried = ((own, trial.us) for trial in trials if (own := self._build_of(trial)))
        time_us = winner.us if isinstance(winner.outcome, Timing) else None
        return point.request.backend.handover(point.problem, self.build, time_us, tried)

    @functools.cached_property
    def package(self) -> dict[str, bytes]:
        """The build and the handover, and for a checked kernel what it takes to call it."""
        if not self.build:
            return {}
        point, verdict = self.result.point, self.result.verdict
        files, runtime = (
            build_files(self.build) | self.kernel,
            point.request.backend.runtime(point.device),
        )
        if (
            runtime
            and verdict.is_portable(point)
            and (plan := self._store.tables(verdict.winner.candidate_key))
        ):
            files |= package_files(point.problem, point.device, runtime, *plan)
        return files

    @property
    def all(self) -> dict[str, bytes]:
        return self.trials | {f"kernel/{name}": data for name, data in self.package.items()}

    def _build_of(self, trial: Trial) -> Build | None:
        build = self._store.build(trial.build_key) if trial.build_key else None
        return build if isinstance(build, Build) else None
