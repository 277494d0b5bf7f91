"""The files that come with a point's result. They are made when they are first asked for."""

import functools

from orchestrator.backends.compiler import Compiler
from orchestrator.engine.result import Solution
from orchestrator.export.standalone import Tried, standalone_files
from orchestrator.measure.records import Timing
from orchestrator.report.mask_picture import mask_png
from orchestrator.report.trials import searched, trial_files
from orchestrator.runtime.build import Build
from orchestrator.runtime.package import build_files, package_files
from orchestrator.search.steps import Trial
from orchestrator.store.store import Store


class Artifacts:
    """The trials and the kernel of one result, as files by their names."""

    def __init__(self, solution: Solution, store: Store) -> None:
        self.solution, self._store = solution, store

    @functools.cached_property
    def build(self) -> Build | None:
        return self._build_of(self.solution.verdict.winner)

    @functools.cached_property
    def trials(self) -> dict[str, bytes]:
        return trial_files(self.solution)

    @functools.cached_property
    def kernel(self) -> dict[str, bytes]:
        """The standalone files. Without a device, or on a busy one, it has no time."""
        problem, device, _, verdict = self.solution
        winner = verdict.winner
        if not (winner.passed or device.kind == "rocm") or not self.build:
            return {}
        trials = searched(self.solution) or [winner]
        tried: Tried = ((own, trial.us) for trial in trials if (own := self._build_of(trial)))
        time_us = winner.us if isinstance(winner.outcome, Timing) else None
        return standalone_files(problem, self.build, time_us, tried)

    @functools.cached_property
    def package(self) -> dict[str, bytes]:
        """The build and the standalone files, and for a checked kernel what it takes to call it."""
        if not self.build:
            return {}
        problem, device, backend, verdict = self.solution
        files = build_files(self.build) | self.kernel
        plan = verdict.winner.passed and self._store.tables(verdict.winner.candidate_key)
        if plan and isinstance(backend, Compiler):
            runtime = backend.runtime(device)
            updates = verdict.winner.updates
            files |= package_files(problem, device, runtime, *plan, updates)
        return files

    @property
    def pictures(self) -> dict[str, bytes]:
        """Of each mask, and of the plans."""
        problem, winner = self.solution.problem, self.solution.verdict.winner
        groups = {role: group for group, role in problem.op.roles.items()}
        files = {f"{groups[role]}.png": mask_png(mask) for role, mask in problem.masks.items()}
        for name, key in ({"plan": ""} | winner.pictures).items():
            if picture := self._store.picture(key or winner.candidate_key):
                files[f"{name}.png"] = picture
        return files

    def _build_of(self, trial: Trial) -> Build | None:
        build = self._store.build(trial.build_key) if trial.build_key else None
        return build if isinstance(build, Build) else None
