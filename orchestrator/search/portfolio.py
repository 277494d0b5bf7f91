"""Chooses the few configurations that serve all sizes of a sweep, and one of them for any size."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class TimeTable:
    """Each configuration's time at each size. It is infinite for a failure, and NaN if unknown."""

    sizes: Floats  # (points, axes)
    times: Floats  # (points, configurations). Each point has a finite one.

    @property
    def losses(self) -> Floats:
        """The share by which a time exceeds the best at its size."""
        return self.times / np.fmin.reduce(self.times, axis=1, keepdims=True) - 1

    def by_mean_loss(self) -> NDArray[np.intp]:
        """All configurations. Those that run at more sizes come first."""
        losses = self.losses
        known = np.isfinite(losses)
        return np.lexsort((np.log1p(losses).sum(0, where=known), -known.sum(0)))

    def cover(self, within: float) -> list[int]:
        """The fewest configurations of which one is `within` this loss at every size."""
        from scipy import optimize  # It is slow to import.

        ranked, count = self.by_mean_loss(), self.times.shape[1]
        covers = self.losses[:, ranked] <= within
        # Of equally small sets, this takes the one whose members do best at the other sizes.
        costs = 1 + np.arange(count) / count / (len(covers) + 1)
        needs = optimize.LinearConstraint(covers.astype(float), lb=1)
        found = optimize.milp(costs, constraints=needs, integrality=1, bounds=(0, 1))
        return [int(config) for config in ranked[found.x > 0.5]]

    def order_at(self, size: Floats, chosen: list[int]) -> list[int]:
        """As they rank at the nearest swept size: first the chosen ones, then others that ran."""
        distances = abs(_doublings(self.sizes) - _doublings(size)).sum(1)
        times = self.times[distances.argmin()]
        ranked = [int(config) for config in np.argsort(times, kind="stable")]
        others = [config for config in ranked if config not in chosen and times[config] < np.inf]
        return [config for config in ranked if config in chosen] + others

    def held_out_losses(self, within: float) -> Floats:
        """At each size, the loss of a portfolio that is chosen without that size."""
        found = np.full(len(self.sizes), np.nan)
        for point, losses in enumerate(self.losses if len(found) > 1 else ()):
            rest = TimeTable(np.delete(self.sizes, point, 0), np.delete(self.times, point, 0))
            order = losses[rest.order_at(self.sizes[point], rest.cover(within))]
            found[point] = next(iter(order[order != np.inf]), np.inf)
        return found


def _doublings(sizes: Floats) -> Floats:
    return np.arcsinh(sizes / 1e-9) / np.log(2)  # type: ignore[no-any-return]
