"""What `orchestrator.tune` returns."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.api.call import SweepCall
from orchestrator.api.size_sweep import SizeSweep
from orchestrator.engine.result import Row
from orchestrator.kernels.common.space import Params
from orchestrator.measure.records import Timing
from orchestrator.runtime.kernel import Kernel
from orchestrator.runtime.package import Package, package_in
from orchestrator.search.base import Verdict
from orchestrator.search.steps import Trial
from orchestrator.sweeps.run import Finished
from orchestrator.util.errors import Failure, Status, UsageError
from orchestrator.util.keys import digest

if TYPE_CHECKING:
    import pandas as pd

    from orchestrator.api.portfolio import Portfolio


class Tuning:
    """The trials of one call of `tune`, and its winner. Each size or mask is a point."""

    def __init__(self, call: SweepCall, finished: Finished, kernels: Path) -> None:
        # Only a portfolio runs it again, and it may hold copies of the caller's arrays.
        self._call = call if len(finished.rows) > 1 else dataclasses.replace(call, values={})
        self._finished = finished
        self._rows = [row for row in finished.rows if row["status"] == Status.OK]
        if not self._rows:
            _raise_failure(finished)
        self._packages: dict[int, Package] = {
            row["point"]: package_in(kernels / str(row["point"])) for row in self._rows
        }

    @property
    def best(self) -> Params:
        """The fastest configuration. Of several points, the one that loses least on average."""
        if len(self._finished.rows) == 1:
            return dict(self._rows[0]["kernel_params"])
        return self._sweep().best_overall()

    @functools.cached_property
    def kernel(self) -> "Kernel | Portfolio":
        """The winner as a callable. Over several sizes, it is their `portfolio`."""
        if len(self._finished.rows) == 1:
            return Kernel(*self._packages.values())
        from orchestrator.api.portfolio import portfolio

        return portfolio(self)

    @functools.cached_property
    def trials(self) -> "pd.DataFrame":
        """A row for each configuration that was tried at each point."""
        import pandas as pd

        from orchestrator.report.curves import axes_of

        rows, verdicts = self._finished.rows, self._finished.verdicts
        axes = axes_of(rows)
        frame = pd.DataFrame(
            {axis.removeprefix("op."): row.get(axis) for axis in axes} | trial
            for row in rows
            for trial in _trial_rows(verdicts[row["point"]])
        )
        return frame.astype(dict.fromkeys(("time_us", "screening_us", "rel_error"), float))

    @functools.cached_property
    def results(self) -> "pd.DataFrame":
        """A row for each point, as `orchestrator.results` has them."""
        from orchestrator.api.frame import frame_of

        finished = self._finished
        if finished.run_id:
            return frame_of(finished.rows, finished.name, finished.run_id)
        from orchestrator.tracking.sweeps import sweep_with_key

        found = sweep_with_key(finished.key, self._call.workdir)
        run_ids = {row["point"]: row["run_id"] for row in found.rows} if found else {}
        rows = [row | {"run_id": run_ids.get(row["point"])} for row in finished.rows]
        return frame_of(rows, finished.name, found.run_id if found else None)

    @property
    def run_id(self) -> str | None:
        """Of the point's run in MLflow, or of the parent of several. None if MLflow is away."""
        frame = self.results
        found: str | None = frame.run_id[0] if len(frame) == 1 else frame.attrs["run_id"]
        return found

    @property
    def time_us(self) -> float | None:
        """The winner's, if there is one point."""
        return self._rows[0]["time_us"] if len(self._finished.rows) == 1 else None

    @property
    def speedup(self) -> float | None:
        """Over the baseline, if there is one point."""
        return self._rows[0]["speedup"] if len(self._finished.rows) == 1 else None

    @property
    def note(self) -> str | None:
        """What a reader of the result must know, such as that there was no reference."""
        notes = (part for row in self._rows for part in (row["note"] or "").split("; "))
        return "; ".join(dict.fromkeys(filter(None, notes))) or None

    def __repr__(self) -> str:
        parts = [f"best={self.best}"]
        parts += [f"{n}={v:.4g}" for n in ("time_us", "speedup") if (v := getattr(self, n))]
        return f"Tuning({', '.join(parts + [f'note={self.note!r}'] * bool(self.note))})"

    def _sweep(self) -> SizeSweep:
        verdicts = self._finished.verdicts
        trials = [list(verdicts[row["point"]].trials) for row in self._rows]
        signatures = [package.signature for package in self._packages.values()]
        return SizeSweep(self._call, self._rows, trials, signatures)


def _raise_failure(finished: Finished) -> None:
    if not finished.rows:
        raise UsageError("tune takes no dry run")
    verdict = finished.verdicts[0]
    failure = verdict.failure
    assert failure
    if failure.is_usage or (failure.status is Status.UNSUPPORTED and not verdict.trials):
        raise UsageError(failure.message)
    shown = ", ".join(f"{name}={value}" for name, value in verdict.winner.params.items())
    where = f"no configuration works; with {shown}: " * bool(shown and not verdict.winner.passed)
    error = RuntimeError(f"{where}{failure.status}: {failure.message}")
    error.add_note(failure.log[-4000:])
    raise error


def _trial_rows(verdict: Verdict) -> list[Row]:
    """A finalist's row has what the final found."""
    latest: dict[str, Trial] = {}
    screenings: dict[str, float] = {}
    for trial in verdict.trials:
        latest[key := digest(trial.params)] = trial
        if trial.screened:
            screenings[key] = trial.us
    rows = []
    for key, trial in latest.items():
        outcome, us = trial.outcome, screenings.get(key, math.inf)
        failure = outcome if isinstance(outcome, Failure) else None
        own: dict[str, Any] = {
            "status": str(failure.status if failure else Status.OK),
            "time_us": trial.us if isinstance(outcome, Timing) else None,
            "stage": "screening" if trial.screened else "final",
            "screening_us": us if us < math.inf else None,
            "rel_error": getattr(outcome, "rel_error", None),
            "build_ms": trial.plan_stats.get("build_ms"),
            "error": failure and failure.message,
            "log": failure and failure.log,
        }
        rows.append({f"kernel.{n}" if n in own else n: v for n, v in trial.params.items()} | own)
    return rows
