"""A search's trials as a table, as progress, and in the T4 format of the autotuning community."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

from orchestrator.engine.result import Row, Solution
from orchestrator.measure.records import Timing, Untimed
from orchestrator.report.rows import as_csv
from orchestrator.search.steps import Trial
from orchestrator.util.errors import Failure, Status

_T4_VERSION = "1.0.0"
_INVALIDITY = {
    Status.UNSUPPORTED: "constraints",
    Status.COMPILE_ERROR: "compile",
    Status.RUNTIME_ERROR: "runtime",
    Status.OUT_OF_MEMORY: "runtime",
    Status.TIMEOUT: "timeout",
    Status.WRONG_RESULT: "correctness",
}


def searched(solution: Solution) -> list[Trial]:
    """Each screened candidate once, in the order of the search."""
    first: dict[str, Trial] = {}
    for trial in solution.verdict.trials:
        if trial.screened:
            first.setdefault(trial.identity, trial)
    return list(first.values())


def progress(solution: Solution) -> dict[str, list[tuple[int, float]]]:
    """The best so far after each trial, from the first one that ran."""
    series: dict[str, list[tuple[int, float]]] = {}
    for row in _rows(solution):
        for name in ("best_time_us", "best_tflops"):
            if row[name] is not None:
                series.setdefault(name, []).append((row["trial"], row[name]))
    return series


def improvements(steps: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Of such a series, those where it changes, and the last."""
    changes = [now for before, now in itertools.pairwise(steps) if now[1] != before[1]]
    return list(dict.fromkeys([*steps[:1], *changes, *steps[-1:]]))


def trial_files(solution: Solution) -> dict[str, bytes]:
    """None for a point that had no search."""
    if not (trials := searched(solution)):
        return {}
    t4 = {
        "schema_version": _T4_VERSION,
        "metadata": {"timeunit": "milliseconds"},
        "results": [_t4_result(trial) for trial in trials],
    }
    return {
        "trials.csv": as_csv(list(_rows(solution))),
        "trials.t4.json": json.dumps(t4, indent=1).encode(),
    }


def _rows(solution: Solution) -> Iterator[Row]:
    problem, winner = solution.problem, solution.verdict.winner
    flops, best = problem.op.flops(problem), math.inf
    finals = [trial for trial in solution.verdict.trials if not trial.screened]

    def rate(us: float) -> float | None:
        return flops / us / 1e6 if flops is not None and us < math.inf else None

    for number, trial in enumerate((*searched(solution), *finals), start=1):
        outcome, best = trial.outcome, min(best, trial.us)
        timing = outcome if isinstance(outcome, Timing) else None
        counts = trial.screened and best < math.inf
        yield {
            "trial": number,
            "stage": "screening" if trial.screened else "final",
            "plan": trial.plan,
            "status": str(outcome.status if isinstance(outcome, Failure) else Status.OK),
            "time_us": timing and timing.median_us,
            "tflops": rate(trial.us),
            "best_time_us": best if counts else None,
            "best_tflops": rate(best) if counts else None,
            "samples": timing and len(timing.samples_us),
            "fewer_threads": trial.fewer_threads,
            "cut_short": timing and timing.cut_short,
            "timer": timing and timing.timer,
            "rel_error": None if isinstance(outcome, Failure) else outcome.rel_error,
            "build_ms": trial.plan_stats.get("build_ms"),
            "winner": not trial.screened and trial.passed and outcome == winner.outcome,
            "error": outcome.message if isinstance(outcome, Failure) else None,
            **{f"kernel.{name}": value for name, value in trial.params.items()},
        }


def _t4_result(trial: Trial) -> dict[str, Any]:
    outcome = trial.outcome
    times: dict[str, object] = {"framework": trial.generate_ms, "runtimes": []}
    if "build_ms" in trial.plan_stats:  # The schema has one name, and Kernel Tuner writes another.
        times |= dict.fromkeys(("compilation_time", "compilation"), trial.plan_stats["build_ms"])
    value: float | str
    if isinstance(outcome, Timing):
        times["runtimes"] = [us / 1e3 for us in outcome.samples_us]
        invalidity, value = "correct", outcome.median_us / 1e3
    elif isinstance(outcome, Untimed):
        invalidity, value = "runtime", outcome.cause
    else:
        invalidity, value = _INVALIDITY[outcome.status], outcome.message
    return {
        **({"timestamp": trial.taken_at} if trial.taken_at else {}),
        "configuration": {"plan": trial.plan, **trial.params},
        "times": times,
        "invalidity": invalidity,
        "correctness": int(trial.passed),
        "measurements": [{"name": "time", "value": value, "unit": "ms"}],
        "objectives": ["time"],
    }
