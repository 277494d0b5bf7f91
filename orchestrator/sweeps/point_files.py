"""Writes what comes with each result: its trials, its kernel, and its run in the outbox."""

from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.report.artifacts import Artifacts
from orchestrator.report.trials import improvements, progress
from orchestrator.store.store import Store
from orchestrator.sweeps.result_files import cannot_write
from orchestrator.tracking.outbox import Journal
from orchestrator.tracking.point_runs import PointRun, Waiting
from orchestrator.util.files import write_atomically


@dataclass
class Written:
    """What the driver must know of a batch."""

    waiting: list[Waiting] = field(default_factory=list)
    progress: dict[int, list[tuple[int, float]]] = field(default_factory=dict)  # Of the searches.
    warnings: list[str] = field(default_factory=list)
    failure: str | None = None  # Why the results' folder isn't whole.


@dataclass(frozen=True)
class PointFiles:
    """Where they go. It travels to the process that writes them."""

    folder: Path
    kernels: bool  # Whether each point's whole package is written.
    cache: Path
    journal: Journal

    def write(self, runs: list[tuple[PointRun, bool]]) -> Written:
        """Each comes with whether it goes into the outbox."""
        written = Written()
        store = Store(self.cache, written.warnings.append)
        for run, is_logged in runs:
            artifacts, point = Artifacts(run.solution, store), run.description.number
            try:
                for name, content in self._files(str(point), artifacts).items():
                    write_atomically(self.folder / name, content)
            except OSError as error:
                written.failure = cannot_write(self.folder, error)
                written.warnings.append(written.failure)
            if is_logged:
                written.waiting.append(run.keep(self.journal, artifacts, written.warnings))
            if artifacts.trials:
                best = progress(run.solution).get("best_time_us", [])
                written.progress[point] = improvements(best)
        return written

    def _files(self, point: str, artifacts: Artifacts) -> dict[str, bytes]:
        trials, kernel = artifacts.trials, artifacts.package if self.kernels else artifacts.kernel
        files = {f"trials/{name.replace('trials', point)}": data for name, data in trials.items()}
        return files | {f"kernels/{point}/{name}": data for name, data in kernel.items()}
