"""The untried configurations of a search space, and the model that says which to try next."""

import math
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from orchestrator.kernels.common.space import Params, Space, Value

Place = tuple[int, ...]  # Of a configuration: the index of its value on each axis.


class Pool:
    """Gives each configuration once: in the space's order, or shuffled by a seed."""

    def __init__(self, space: Space, seed: int | None) -> None:
        self.axes = {name: list(values) for name, values in space.axes.items()}
        configs = list(space)
        if seed is not None:
            # NumPy promises that a bit generator's stream never changes.
            order = np.argsort(np.random.PCG64(seed).random_raw(len(configs)))
            configs = [configs[index] for index in order]
        self._left = {self.place(params): params for params in configs}

    def __len__(self) -> int:
        return len(self._left)

    def place(self, params: Params) -> Place:
        """With -1 for a value that is missing, or not on its axis."""
        return tuple(
            values.index(params[name]) if params.get(name) in values else -1
            for name, values in self.axes.items()
        )

    def discard(self, params: Params) -> None:
        self._left.pop(self.place(params), None)

    def take(self) -> Params:
        return self._left.pop(next(iter(self._left)))

    def take_at(self, place: Place) -> Params:
        """The one that is the fewest steps away. Any value will do for an axis at -1."""
        if place not in self._left:
            places = np.array(list(self._left))
            distances = abs(places - place) @ (np.array(place) >= 0)
            place = tuple(places[distances.argmin()].tolist())
        return self._left.pop(place)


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
