"""Proposes configurations by Optuna's tree-structured Parzen estimator."""

import math
import warnings
from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from orchestrator.backends.base import Params
from orchestrator.tuning.base import Trial
from orchestrator.tuning.pool import Pool

_BLIND_TRIALS = 6  # Fewer say too little for a model.

optuna.logging.set_verbosity(optuna.logging.ERROR)


def suggested(pool: Pool, trials: Sequence[Trial], count: int, seed: int) -> list[Params]:
    """Optuna knows no constraints and repeats itself, so the nearest untried one stands in."""
    distributions: dict[str, BaseDistribution] = {
        name: CategoricalDistribution(range(len(values)))
        if any(isinstance(value, str) for value in values)
        else IntDistribution(0, len(values) - 1)
        for name, values in pool.axes.items()
    }
    with warnings.catch_warnings(action="ignore"):  # Some releases call these experimental.
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_BLIND_TRIALS,
            multivariate=True,
            constant_liar=True,
            seed=(seed + 7919 * len(trials)) % 2**32,
        )
    study = optuna.create_study(sampler=sampler)
    # A failure counts as slower than anything that ran.
    worst = 2 * max((trial.us for trial in trials if math.isfinite(trial.us)), default=1)
    for trial in trials:
        if -1 not in (place := pool.place(trial.params)):
            params = dict(zip(pool.axes, place, strict=True))
            known = optuna.create_trial(
                params=params, distributions=distributions, value=min(trial.us, worst)
            )
            study.add_trial(known)
    asked = (study.ask(distributions).params for _ in range(min(count, len(pool))))
    return [pool.take_at(tuple(params[name] for name in pool.axes)) for params in asked]
