"""A sweep's jobs, each a tuple of Hydra's overrides. They are counted, and made only on demand."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Job = tuple[str, ...]
_SAMPLED = 8  # Values from the start of each axis. Its last one is taken too.


@dataclass(frozen=True)
class Axis:
    """Each value is one override, or several that go together."""

    values: Sequence[Job]
    ordered: bool = False  # They are numbers that rise or fall, so neighbours are alike.
    groups: bool = False  # They choose from a config group, so each brings code of its own.


@dataclass(frozen=True)
class Interval:
    """Only a search can take values from it."""

    key: str
    low: float
    high: float
    whole: bool
    log: bool

    @property
    def values(self) -> Sequence[Job]:
        return [self.at(self.low), self.at(self.high)]

    def at(self, value: float) -> Job:
        return (f"{self.key}={int(value) if self.whole else float(f'{value:.4g}')}",)


Grid = Sequence[Axis | Interval]


def filled_key(name: str) -> str:
    """The key in the config that a group fills, so `mask@mask.a` becomes `mask.a`."""
    return name.rpartition("@")[2]


def job_of(values: Sequence[Job]) -> Job:
    return tuple(itertools.chain.from_iterable(values))


@dataclass(frozen=True)
class Space:
    """All jobs of a sweep: in each grid, every combination of its axes' values."""

    grids: Sequence[Grid]

    @staticmethod
    def of_jobs(jobs: Sequence[Sequence[str]]) -> "Space":
        return Space([[Axis([tuple(job) for job in jobs])]])

    @property
    def size(self) -> int:
        """A job that is in two grids counts twice."""
        return sum(math.prod(len(axis.values) for axis in grid) for grid in self.grids)

    def __iter__(self) -> Iterator[Job]:
        earlier: set[Job] = set()
        for number, grid in enumerate(self.grids, start=1):
            own = set()
            for job in map(job_of, itertools.product(*(axis.values for axis in grid))):
                if job not in earlier:
                    yield job
                if number < len(self.grids):
                    own.add(job)
            earlier |= own

    def overrides(self) -> list[str]:
        """Each once."""
        axes = (axis for grid in self.grids for axis in grid)
        return list(dict.fromkeys(text for a in axes for value in a.values for text in value))

    def constants(self) -> set[str]:
        """The overrides that every job has."""

        def shared(axis: Axis | Interval) -> set[str]:
            return set(axis.values[0]).intersection(*axis.values)

        return set.intersection(*(set().union(*map(shared, grid)) for grid in self.grids))

    def swept_values(self) -> dict[str, list[str]]:
        """The keys that vary, each with its values as they were typed."""
        axes: dict[str, list[str]] = {}
        constants = self.constants()
        for text in self.overrides():
            if text not in constants:  # Hydra's parser would take a millisecond for each.
                key, _, value = text.partition("=")
                unquoted = re.sub("^'(.*)'$", r"\1", value)
                axes.setdefault(filled_key(key.lstrip("+~")), []).append(unquoted)
        return axes

    def samples(self) -> Iterator[Job]:
        """A few jobs that between them have every choice of a group, and each axis's ends."""
        for grid in self.grids:
            first = [axis.values[0] for axis in grid]
            yield job_of(first)
            for place, axis in enumerate(grid):
                values = axis.values[1:]
                if isinstance(axis, Axis) and not axis.groups and len(values) > _SAMPLED:
                    values = [*values[: _SAMPLED - 1], values[-1]]
                for value in values:
                    yield job_of([*first[:place], value, *first[place + 1 :]])
