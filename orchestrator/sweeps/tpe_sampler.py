"""Searches a sweep's axes for the best point, through Optuna's ask and tell.

Results are told in the order of the points, and each question is asked at a fixed place in that
order. So the same command asks the same again, and an interrupted search replays from the cache.
"""

import math
import random
import warnings
from typing import Any

import optuna
from optuna.trial import TrialState

from orchestrator.engine.point import Request
from orchestrator.engine.result import Row
from orchestrator.sweeps.axes import Axis, Interval, Job, Space, job_of
from orchestrator.sweeps.points import GridSampler, RequestFactory
from orchestrator.sweeps.settings import SpaceSettings

# Of the model, for one point. It keeps naming its favourite, so random draws then take over.
_QUESTIONS = 3
_DRAWS = 2000


class TpeSampler(GridSampler):
    """Chooses each point by the results so far."""

    adapts = True

    def __init__(self, space: Space, factory: RequestFactory, settings: SpaceSettings) -> None:
        super().__init__(space, factory, settings)
        self._search = search = settings.search
        self._sign = -1 if search.maximize else 1
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(action="ignore"):  # That constant_liar is experimental.
            sampler = optuna.samplers.TPESampler(seed=search.seed, constant_liar=True)
        self._study = optuna.create_study(sampler=sampler)
        self._random = random.Random(search.seed)
        self._seen: set[Job] = set()
        self._asked: _Question | None = None
        self._trials: list[optuna.Trial | None] = []  # By point.
        self._rows: dict[int, Row] = {}
        self._told = self._misses = 0

    @property
    def most(self) -> int:
        endless = any(isinstance(axis, Interval) for grid in self.space.grids for axis in grid)
        trials = self._search.trials or 0
        return trials if endless else min(trials, self.space.size)

    @property
    def rules(self) -> object:
        """More trials go on with the same sweep."""
        return super().rules, self._search.model_dump(exclude={"trials"})

    def tell(self, row: Row) -> None:
        self._rows[row["point"]] = row

    def best(self) -> Row | None:
        rows = (row for _, row in sorted(self._rows.items()) if self._loss(row) < math.inf)
        return min(rows, key=self._loss, default=None)

    def _loss(self, row: Row) -> float:
        value = row[self._search.figure] if row["status"] == "ok" else None
        return math.inf if value is None else self._sign * float(value)

    def _next(self) -> Job | None:
        if self.taken == self.most:
            self.exhausted = True
            return None
        while self._told <= self.taken - self._search.parallel:
            if self._told not in self._rows:
                return None
            if trial := self._trials[self._told]:  # A failure counts as the worst.
                self._study.tell(trial, self._loss(self._rows[self._told]))
            self._told += 1
        while self._misses < _QUESTIONS + _DRAWS:
            self._misses += 1
            trial = self._study.ask() if self._misses <= _QUESTIONS else None
            self._asked = _Question(self.space, trial, self._random)
            if self._asked.job not in self._seen:
                self._seen.add(self._asked.job)
                return self._asked.job
            self._made(None)
        self._asked = None  # The rest is what the random draws have missed of a small space.
        job = next((job for job in self._jobs if job not in self._seen), None)
        self.exhausted = job is None
        return job

    def _made(self, request: Request | None) -> None:
        asked = self._asked
        if request:
            if asked and not asked.trial:  # The model learns from random draws too.
                self._study.enqueue_trial(asked.values)
                asked = _Question(self.space, self._study.ask(), self._random)
            self._trials.append(asked.trial if asked else None)
            self._misses = 0 if asked else self._misses
        elif asked and asked.trial:
            self._study.tell(asked.trial, state=TrialState.FAIL)


class _Question:
    """One job, as the trial suggests it, or else at random."""

    def __init__(self, space: Space, trial: optuna.Trial | None, rng: random.Random) -> None:
        self.trial, self._rng = trial, rng
        self.values: dict[str, Any] = {}
        number = self._index("grid", len(space.grids), ordered=False)
        grid = space.grids[number]
        self.job = job_of([self._value(f"{number}.{n}", axis) for n, axis in enumerate(grid)])

    def _value(self, name: str, axis: Axis | Interval) -> Job:
        if isinstance(axis, Axis):
            return axis.values[self._index(name, len(axis.values), axis.ordered)]
        low, high, log = axis.low, axis.high, axis.log
        if self.trial and axis.whole:
            value: float = self.trial.suggest_int(name, int(low), int(high), log=log)
        elif self.trial:
            value = self.trial.suggest_float(name, low, high, log=log)
        else:
            share = self._rng.random()
            value = low * (high / low) ** share if log else low + (high - low) * share
        self.values[name] = value = round(value) if axis.whole else value
        return axis.at(value)

    def _index(self, name: str, count: int, ordered: bool) -> int:
        if count == 1:
            return 0
        if not self.trial:
            index = self._rng.randrange(count)
        elif ordered:
            index = self.trial.suggest_int(name, 0, count - 1)
        else:
            index = self.trial.suggest_categorical(name, range(count))
        self.values[name] = index
        return index
