"""One CPU's share of a round of evolution, with MetaSchedule's mutators, features and cost model.

Its own EvolutionarySearch lives in one process, and spends most of its time on schedules that it
then refuses, or that it ranks with a model that has seen nothing yet.
"""

import json
import math
import random
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from orchestrator.backends.tvm import expr
from orchestrator.backends.tvm.expr import SEARCHED, Individual
from orchestrator.backends.tvm.meta import schedules
from orchestrator.backends.tvm.meta.sketches import Decision, decisions_of, sketches_of
from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Tiles
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError
from orchestrator.util.imports import without

_FEWEST_TIMES = 8  # That a model is trained on.
_SCORED = 6  # So many schedules are scored for each that is asked for.
_ATTEMPTS = 12  # And so many are tried for each that is scored.
_PARENTS = 12
_FRESH = 0.2  # The share that has no parent.
_MOST_ACCUMULATORS = 256  # Of a GPU's thread. With more, a kernel spills and compiles slowly.


class Population:
    """Mutates the fastest schedules, and keeps those that the cost model ranks best."""

    def __init__(self, problem: Problem, device: Device, seed: int) -> None:
        self._sketches, self._random = sketches_of(problem, device), random.Random(seed)
        self._hints = expr.space(problem, device, Tiles()).axes
        self._extractor = ms.feature_extractor.PerStoreFeature()
        self._seen: set[str] = set()

    def described(self, params: Params) -> Individual | None:
        try:
            sketch, schedule = schedules.scheduled(self._sketches, params)
        except StageError:
            return None
        return None if sketch is None else self._individual(sketch, schedule)

    def evolve(self, timed: list[tuple[Individual, float]], count: int) -> list[Individual]:
        if not self._sketches.traces:
            return []
        self._seen = {str(individual.params) for individual, _ in timed}
        best_us = min((us for _, us in timed), default=math.inf)
        ran = [replace(individual, score=best_us / us) for individual, us in timed if us < math.inf]
        score = _trained(timed, best_us) if len(ran) >= _FEWEST_TIMES else None
        wanted = count * _SCORED if score else count
        children: list[Individual] = []
        for _ in range(wanted * _ATTEMPTS):
            if score and self._random.random() > _FRESH:
                parents = sorted((*ran, *children), key=lambda s: -s.score)[:_PARENTS]
                child = self._mutant(parents[int(len(parents) * self._random.random() ** 2)])
            else:
                child = self._fresh()
            if child and str(child.params) not in self._seen:
                self._seen.add(str(child.params))
                children.append(replace(child, score=score(child) if score else 0.0))
                if len(children) == wanted:
                    break
        return sorted(children, key=lambda individual: -individual.score)[:count]

    def _fresh(self) -> Individual | None:
        """The default schedule under any hints, or a sketch under any decisions."""
        if self._random.random() < 0.5:
            hints = {name: self._random.choice(values) for name, values in self._hints.items()}
            return self.described(hints)
        sketch = self._random.randrange(len(self._sketches.traces))
        return self._mutated(sketch, decisions_of(self._sketches.traces[sketch]), steps=40)

    def _mutant(self, parent: Individual) -> Individual | None:
        decisions = json.loads(str(parent.params["decisions"]))
        return self._mutated(int(parent.params["sketch"]), decisions, self._random.randint(1, 3))

    def _mutated(self, sketch: int, decisions: list[Decision], steps: int) -> Individual | None:
        """A step costs microseconds, and making the schedule a tenth of a second."""
        odds = self._sketches.context.space_generator.mutator_probs
        mutators, weights = list(odds), [weight.value for weight in odds.values()]
        trace = self._sketches.trace(sketch, decisions)
        for _ in range(10 * steps):
            (mutator,) = self._random.choices(mutators, weights)
            try:
                moved = ms._ffi_api.MutatorApply(mutator, trace, self._random.randint(1, 2**30))
            except (RuntimeError, ValueError):  # The steps so far don't go together.
                return None
            if moved is not None and (self._may_run(moved) or not self._may_run(trace)):
                trace, steps = moved, steps - 1
            if steps <= 0 and self._may_run(trace):
                break
        decisions = decisions_of(trace)
        if str(_params(sketch, decisions)) in self._seen or not self._may_run(trace):
            return None
        schedule = self._sketches.given(sketch, decisions)
        if schedule is None:
            self._seen.add(str(_params(sketch, decisions)))
        return schedule and self._individual(sketch, schedule)

    def _may_run(self, trace: s_tir.Trace) -> bool:
        """What VerifyGPUCode refuses most often shows in the tiles alone."""
        tiles: list[list[int]] = []
        for decision in decisions_of(trace):
            if isinstance(decision, list) and len(decision) == 5:
                tiles.append(decision)
            elif tiles:  # The spatial axes of the first tiled block have ended.
                break
        if not tiles:
            return True
        blocks, virtual, threads, *inner = np.prod(tiles, axis=0).tolist()
        if any(instruction.kind.name == "Blockize" for instruction in trace.insts):
            return bool(threads <= 32 and 8 * math.prod(inner) <= _MOST_ACCUMULATORS)
        outputs = virtual * math.prod(inner)
        enough = threads >= 32 or blocks * threads * outputs <= 64
        return bool(enough and threads <= 1024 and virtual <= 8 and outputs <= _MOST_ACCUMULATORS)

    def _individual(self, sketch: int, schedule: s_tir.Schedule) -> Individual | None:
        candidate = ms.MeasureCandidate(schedule, [])
        try:
            (features,) = self._extractor.extract_from(self._sketches.context, [candidate])
        except (RuntimeError, ValueError):  # It lowers the schedule, as a build would.
            return None
        params = _params(sketch, decisions_of(schedule.trace.simplified(True)))
        values = features.numpy().astype(np.float32)
        return Individual(params, values) if len(values) else None


def _params(sketch: int, decisions: list[Decision]) -> Params:
    text = json.dumps(decisions, separators=(",", ":"))
    return {"schedule": SEARCHED, "sketch": sketch, "decisions": text}


def _trained(
    timed: list[tuple[Individual, float]], best_us: float
) -> Callable[[Individual], float]:
    """The model's `update` and `predict` would make every schedule again, for its features."""
    without("xgboost", "sklearn")  # That would take seconds.
    model = ms.cost_model.XGBModel(num_tuning_cores=1)
    speeds = np.array([best_us / us for _, us in timed], dtype=np.float32)
    model._train([individual.features for individual, _ in timed], speeds)
    return lambda individual: float(model._predict([individual.features])[0])
