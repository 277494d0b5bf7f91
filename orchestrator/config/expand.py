"""Reads a sweep's overrides, its paired keys and its named cases into axes."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Override, RangeSweep

from orchestrator.config.arguments import respelt, spelt
from orchestrator.engine.result import flattened
from orchestrator.masks.readers.content import about, listed
from orchestrator.masks.readers.detect import matrices_of_checkpoint
from orchestrator.sweeps.axes import Axis, Grid, Interval, Job, Space, filled_key, job_of
from orchestrator.sweeps.settings import SpaceSettings
from orchestrator.util.errors import UsageError


def expand(
    loader: ConfigLoader,
    grids: Sequence[Sequence[str]],
    arguments: Sequence[str],
    settings: SpaceSettings,
) -> Space:
    """`arguments` are the command line's, and win over all that a file says."""
    reader, callers_state = _Reader(loader, settings), random.getstate()
    random.seed(0)  # Hydra's shuffle() must give the same command the same order.
    try:
        space = Space([reader.grid(grid, arguments) for grid in grids])
    finally:
        random.setstate(callers_state)
    for key in (key for keys in settings.zip for key in keys if key not in reader.paired):
        raise UsageError(f"sweep.zip has {key}, which is not swept")
    points = settings.search.trials or space.size
    if points > settings.max_points:
        raise _too_many(f"{points:,}", settings)
    return space


class _Reader:
    def __init__(self, loader: ConfigLoader, settings: SpaceSettings) -> None:
        self._loader, self._settings = loader, settings
        self._parser = OverridesParser.create(config_loader=loader)
        self.paired: set[str] = set()

    def grid(self, texts: Sequence[str], arguments: Sequence[str]) -> Grid:
        typed = {_name(o): o for o in self._parser.parse_overrides(list(arguments))}
        overrides = self._parser.parse_overrides([*texts, *arguments])
        for override in (o for o in overrides if _is_own(o) and o.is_sweep_override()):
            raise UsageError(f"{_name(override)} holds for the whole sweep, and cannot be swept")
        axes = {
            o.get_key_element(): (_name(o), self._axis(o, overrides))
            for o in overrides
            if not _is_own(o)
        }
        cases: list[tuple[str, Axis | Interval]] = []
        for name, table in (self._settings.named or {}).items():
            chosen = next((axes.pop(k)[1] for k in list(axes) if axes[k][0] == name), None)
            cases.append((name, self._cases(name, table, chosen, typed)))
        # A case's overrides come last, so that they win over a file's grid.
        named = [*axes.values(), *cases]
        for keys in self._settings.zip:
            named = self._zipped(named, keys)
        return [axis for _, axis in named]

    def _axis(self, override: Override, others: Sequence[Override]) -> Axis | Interval:
        key, value = override.get_key_element(), override.value()
        if not override.is_sweep_override():
            return Axis([(f"{key}={override.get_value_element_as_str()}",)])
        if isinstance(value, IntervalSweep):
            return self._interval(override, value)
        if isinstance(value, Glob) and key.endswith(".array"):
            names = _layers(override, value, others)
            return Axis([(f"{key}={spelt(name, literal=True)}",) for name in names])
        most = self._settings.max_points
        # Shuffling would make a list of it first.
        numbers = value.range() if isinstance(value, RangeSweep) else ()
        if any(True for _ in islice(numbers, most, most + 1)):
            raise _too_many(
                f"over {most:,} values in {override.input_line}, and so as many", self._settings
            )
        values = list(override.sweep_string_iterator())
        if not values:
            raise UsageError(f"{override.input_line} gives no values")
        groups = self._is_group(override.key_or_group) or key.endswith(("_target_", "includes"))
        return Axis([(f"{key}={text}",) for text in values], _is_ordered(values), groups)

    def _interval(self, override: Override, interval: IntervalSweep) -> Interval:
        low, high, log = interval.start, interval.end, "log" in interval.tags
        if not self._settings.search.trials:
            raise UsageError(
                f"{override.input_line}: a grid does not support sweep type interval; "
                "set sweep.search.trials"
            )
        if low is None or high is None or low >= high or (log and low <= 0):
            raise UsageError(f"{override.input_line}: it should rise, and for log be positive")
        return Interval(override.get_key_element(), low, high, isinstance(low, int), log)

    def _cases(
        self,
        name: str,
        table: Mapping[str | int, Mapping[str, Any]],
        chosen: Axis | Interval | None,
        typed: Mapping[str, Override],
    ) -> Axis:
        cases = {str(case): keys for case, keys in table.items()}
        labels = list(cases)
        if chosen:
            labels = [str(self._parser.parse_override(value[0]).value()) for value in chosen.values]
        for label in [label for label in labels if label not in cases] or [""] * (not labels):
            raise UsageError(f"{name}={label}: sweep.named.{name} has {', '.join(cases) or 'none'}")
        values = [
            (f"++{name}={spelt(label)}", *self._overrides(cases[label], typed)) for label in labels
        ]
        return Axis(values, groups=True)

    def _overrides(self, keys: Mapping[str, Any], typed: Mapping[str, Override]) -> Iterator[str]:
        for key, value in flattened(keys):
            (text,) = respelt([f"{key}={value if self._chooses(key) else spelt(value)}"])
            if _name(self._parser.parse_override(text)) not in typed:
                yield text

    def _chooses(self, key: str) -> bool:
        return self._is_group(respelt([f"{key}=x"])[0].lstrip("+").partition("=")[0].split("@")[0])

    def _is_group(self, key: str) -> bool:
        return bool(self._loader.get_group_options(key))

    def _zipped(
        self, named: list[tuple[str, Axis | Interval]], keys: list[str]
    ) -> list[tuple[str, Axis | Interval]]:
        """The pair takes the place of its first key. A key with one value has it throughout."""
        own = {name: axis for name, axis in named if name in keys}
        self.paired |= own.keys()
        axes = [axis for axis in own.values() if isinstance(axis, Axis)]
        sizes = {len(axis.values) for axis in axes} - {1}
        if len(axes) < len(own) or len(sizes) > 1:
            counts = (
                f"{name} has {len(axis.values) if isinstance(axis, Axis) else 'an interval'}"
                for name, axis in own.items()
            )
            raise UsageError(f"sweep.zip needs as many values of each key: {', '.join(counts)}")
        if not own:
            return named
        count, first = max(sizes, default=1), next(iter(own))
        values: list[Job] = [
            job_of([axis.values[index % len(axis.values)] for axis in axes])
            for index in range(count)
        ]
        pair = Axis(values, all(axis.ordered for axis in axes), any(axis.groups for axis in axes))
        return [(n, pair if n == first else a) for n, a in named if n == first or n not in own]


def _layers(override: Override, glob: Glob, others: Sequence[Override]) -> list[str]:
    """The matrices of a checkpoint whose names match."""
    key = override.key_or_group.removesuffix("array") + "path"
    paths = [other for other in others if other.key_or_group == key][-1:]
    if not paths or paths[0].is_sweep_override():
        raise UsageError(f"{override.input_line} needs one {key} beside it")
    with about(path := str(paths[0].value())):
        names = matrices_of_checkpoint(path)
        if not (found := glob.filter(names)):
            raise UsageError(f"{override.input_line} matches none of its matrices: {listed(names)}")
    return found


def _name(override: Override) -> str:
    return filled_key(override.package or override.key_or_group)


def _is_own(override: Override) -> bool:
    """The keys under `sweep` have been read, and are no part of a point."""
    return override.key_or_group.partition(".")[0] == "sweep"


def _is_ordered(values: list[str]) -> bool:
    try:
        numbers = list(map(float, values))
    except ValueError:
        return False
    return numbers in (sorted(numbers), sorted(numbers, reverse=True))


def _too_many(count: str, settings: SpaceSettings) -> UsageError:
    return UsageError(
        f"the sweep has {count} points, and sweep.max_points is {settings.max_points:,}"
    )
