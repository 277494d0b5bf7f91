"""Proposes configurations by Optuna's tree-structured Parzen estimator."""

import math
import warnings
from collections.abc import Mapping, Sequence

from orchestrator.kernels.common.space import Value
from orchestrator.search.pool import Place

_BLIND_TRIALS = 6  # Fewer say too little for a model.


def suggested(
    axes: Mapping[str, Sequence[Value]], times: Sequence[tuple[Place, float]], count: int, seed: int
) -> list[Place]:
    """Optuna knows no constraints and repeats itself, so these are only places to look near."""
    import optuna  # It is slow to import, and the driver never needs it.
    from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions: dict[str, BaseDistribution] = {
        name: CategoricalDistribution(range(len(values)))
        if any(isinstance(value, str) for value in values)
        else IntDistribution(0, len(values) - 1)
        for name, values in axes.items()
    }
    with warnings.catch_warnings(action="ignore"):  # Some releases call these experimental.
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_BLIND_TRIALS,
            multivariate=True,
            constant_liar=True,
            seed=(seed + 7919 * len(times)) % 2**32,
        )
    study = optuna.create_study(sampler=sampler)
    # A failure counts as slower than anything that ran.
    worst = 2 * max((us for _, us in times if math.isfinite(us)), default=1)
    for place, us in times:
        if -1 not in place:
            params, value = dict(zip(axes, place, strict=True)), min(us, worst)
            study.add_trial(
                optuna.create_trial(params=params, distributions=distributions, value=value)
            )
    asked = (study.ask(distributions).params for _ in range(count))
    return [tuple(params[name] for name in axes) for params in asked]
