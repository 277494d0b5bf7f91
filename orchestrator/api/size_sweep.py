"""A sweep of a user's kernel over sizes, with all its trials: from `tune`, or from MLflow."""

import functools
import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from orchestrator.api.call import SweepCall
from orchestrator.engine.result import Row
from orchestrator.kernels.common.space import Params
from orchestrator.runtime.package import SIGNATURE_FILE, Signature
from orchestrator.search.base import usual_threads
from orchestrator.search.portfolio import TimeTable
from orchestrator.search.steps import Trial
from orchestrator.util.errors import UsageError
from orchestrator.util.keys import digest


@dataclass(frozen=True)
class SizeSweep:
    """The points of a sweep of `op=custom` that have a winner."""

    call: SweepCall
    rows: list[Row]
    trials: list[list[Trial]]
    signatures: list[Signature]

    @functools.cached_property
    def configs(self) -> list[Params]:
        return list({digest(t.params): t.params for own in self.trials for t in own}.values())

    def times(self) -> np.ndarray:
        """Screenings compare with each other, and not with a final's times."""
        searches = dict(text.partition("=")[::2] for text in self.call.arguments)
        has_budget = any(
            searches.get(f"tuning.{k}", "null") != "null" for k in ("trials", "seconds")
        )
        is_whole = not has_budget and all(row["tuning"] == "full" for row in self.rows)
        places = {digest(params): place for place, params in enumerate(self.configs)}
        times = np.full((len(self.rows), len(places)), np.inf if is_whole else np.nan)
        for line, trials in zip(times, self.trials, strict=True):
            screened = [trial for trial in trials if trial.screened] or trials
            usual = usual_threads(screened)
            for trial in screened:  # A busy device may have left it no time, or fewer threads.
                compares = trial.us < np.inf and trial.fewer_threads == usual
                line[places[digest(trial.params)]] = trial.us if compares else np.nan
            line[[places[digest(trial.params)] for trial in trials if not trial.passed]] = np.inf
        return times

    def best_overall(self) -> Params:
        table = TimeTable(np.zeros((len(self.rows), 0)), self.times())
        return self.configs[int(table.by_mean_loss()[0])]


def stored_sweep(name: "str | os.PathLike[str]", workdir: Path) -> SizeSweep:
    from orchestrator.tracking.reader import open_reader
    from orchestrator.tracking.sweeps import find_sweep, parent_named

    sweep = find_sweep(os.fspath(name), workdir)
    rows = [row for row in sweep.rows if row["status"] == "ok" and row["run_id"]]
    if not rows or any(
        not str(row.get("op.path")).endswith(".py") or row["op"] != "custom" for row in rows
    ):
        raise UsageError(
            f"{sweep.name} should be a logged sweep of op=custom. After tune, pass its result"
        )
    trials, signatures = [], []
    with open_reader(sweep.workdir) as reader:
        for row in rows:
            run = reader.point(row["run_id"])
            if not run or not (content := reader.file(run, "trials.json")):
                raise UsageError(f"{row['name']} has no trials: sweep with tuning=full")
            trials.append(TypeAdapter(list[Trial]).validate_python(json.loads(content)))
            signature = reader.file(run, f"kernel/{SIGNATURE_FILE}") or b""
            signatures.append(TypeAdapter(Signature).validate_json(signature))
        parent = parent_named(reader, rows[0]["run_id"])
    arguments = shlex.split(parent.data.tags["arguments"])
    # A config's file may have set a budget.
    arguments += [f"{k}={v}" for k, v in parent.data.params.items() if k.startswith("tuning.")]
    call = SweepCall(arguments, sweep.workdir.absolute(), "tuned", directory=os.getcwd())
    return SizeSweep(call, rows, trials, signatures)
