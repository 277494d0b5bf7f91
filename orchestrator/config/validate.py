"""Validates composed configs into records."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from orchestrator.backends.base import Backend
from orchestrator.backends.custom.choice import own_backend
from orchestrator.backends.custom.native import Native
from orchestrator.config.compose import Composed, Composer, Single, value_at
from orchestrator.engine.point import Options, Request
from orchestrator.masks.base import MaskSource
from orchestrator.masks.groups import MASK_KEYS
from orchestrator.ops.base import Op
from orchestrator.planning.planners import Planner
from orchestrator.search.base import Strategy, Tuner
from orchestrator.sweeps.axes import Job
from orchestrator.sweeps.constraints import Constraint
from orchestrator.sweeps.settings import SpaceSettings, SweepSettings
from orchestrator.util.caches import per_sweep
from orchestrator.util.component import Component, Settings, of_validation
from orchestrator.util.errors import UsageError

S = TypeVar("S", bound=Settings)
_components: Callable[[], dict[tuple[str, str], Component]] = per_sweep(dict)
_known_options: Callable[[], dict[str, Options]] = per_sweep(dict)
_OPTION_KEYS = tuple(Options.model_fields)
_own_backend = per_sweep(own_backend)


class Validator:
    """Makes the requests of a sweep's jobs, and passes over those that aren't wanted."""

    def __init__(self, source: Composer | Single, space: SpaceSettings) -> None:
        self._source = source
        self._constraints = [Constraint(text) for text in space.where]
        self._first: dict[str, Any] | None = None
        self._skipped: dict[str, None] = {}
        self.left_out = 0

    @functools.cached_property
    def settings(self) -> SweepSettings:
        """Known once there has been a request."""
        if self._first is None:
            ruled_out = ": sweep.where rules out every one" * bool(self.left_out)
            raise UsageError(f"the sweep has no points{ruled_out}")
        return _pick(SweepSettings, self._first)

    def request(self, job: Job) -> Request | None:
        if not self.is_wanted(job):
            self.left_out += 1
            return None
        return self._request(job)

    def is_point(self, job: Job) -> bool:
        if not self.is_wanted(job):
            self.left_out += 1
            return False
        return not self._source.has_globs or self._request(job) is not None

    def sample(self, job: Job) -> Request | None:
        """One that is ruled out may still have code that wanted ones need."""
        try:
            return self._request(job)
        except (UsageError, OmegaConfBaseException):
            if self.is_wanted(job):
                raise
            return None

    def report(self) -> None:
        if self._skipped:
            print(f"glob leaves out {', '.join(self._skipped)}", file=sys.stderr)
        self._skipped = {}

    def is_wanted(self, job: Job) -> bool:
        if not self._constraints:
            return True
        given, composed = self._source.given(job), functools.cache(self._source.compose)

        def lookup(key: str) -> object:
            if key in given:  # So a constraint can rule out a job that wouldn't compose.
                return given[key]
            found = composed(job)
            if isinstance(found, str):
                raise _SkippedError
            return value_at(found.config, found.choices, key)

        try:
            return all(constraint.holds(lookup) for constraint in self._constraints)
        except _SkippedError:
            return True

    def _request(self, job: Job) -> Request | None:
        composed = self._source.compose(job)
        if isinstance(composed, str):
            self._skipped[composed] = None
            return None
        request = _request(composed)
        self._first = first = self._first or composed.config
        for key in SweepSettings.model_fields:
            if composed.config.get(key) != first.get(key):
                raise UsageError(f"{key} holds for the whole sweep, and cannot be swept")
        return request


class _SkippedError(Exception):
    pass


def space_settings(config: DictConfig) -> SpaceSettings:
    section = config.get("sweep")
    values = OmegaConf.to_container(section) if isinstance(section, DictConfig) else section or {}
    if isinstance(values, dict):  # A case may interpolate a key that differs from point to point.
        for key in values.keys() - {"named"}:
            part = section[key]
            values[key] = OmegaConf.to_object(part) if OmegaConf.is_config(part) else part
    return _validated(SpaceSettings, values, "sweep.")


def _request(job: Composed) -> Request:
    # Top-level keys of the user's own, added with +, are variables to interpolate.
    config = job.config | {
        group: job.config[group] | {"callable": value} for group, value in job.callables.items()
    }
    options, op = _options(config), _component((Op,), "op", config.get("op"))
    groups = ["mask", *(group for group in MASK_KEYS if group in config)]
    masks = {group: _component((MaskSource,), group, config.get(group)) for group in groups}
    fitted, choices = op.fitted(masks), job.choices
    backend = _component((Backend,), "backend", config.get("backend"))
    if own := _own_backend(op, backend):
        choices, backend = choices | {"backend": own[0]}, own[1]
    if isinstance(backend, Native) and options.device == "auto":
        options = options.model_copy(update={"device": backend.device_kind})
    return Request(
        options=options,
        op=op.model_copy(update=fitted) if fitted else op,
        fitted=fitted,
        masks=masks,
        backend=backend,
        plan=_component((Planner, Strategy), "plan", config.get("plan")),
        tuning=_component((Tuner,), "tuning", config.get("tuning")),
        choices=choices,
        swept=job.swept,
        config=job.config,
    )


def _options(config: dict[str, Any]) -> Options:
    if (known := repr(list(map(config.get, _OPTION_KEYS)))) not in _known_options():
        _known_options()[known] = _pick(Options, config)
    return _known_options()[known]


def _pick(record: type[S], config: dict[str, Any]) -> S:
    return _validated(record, {key: config[key] for key in record.model_fields if key in config})


def _validated(record: type[S], values: object, prefix: str = "") -> S:
    try:
        return record.model_validate(values)
    except ValidationError as error:
        raise UsageError(of_validation(error, prefix)) from error


def _component(kinds: tuple[type[Component], ...], group: str, section: object) -> Any:
    """A section inside it with a `_target_` of its own is a part, and of the same kind."""
    if not isinstance(section, dict) or not isinstance(section.get("_target_"), str):
        raise UsageError(f"{group} needs a config with a _target_")
    # Points share what they have in common, which saves memory and reading users' files again.
    known = group, repr(section)
    if known not in _components():
        _components()[known] = _made(kinds, group, section)
    return _components()[known]


def _made(kinds: tuple[type[Component], ...], group: str, section: dict[str, Any]) -> Component:
    values = dict(section)
    target = values.pop("_target_")
    try:
        found = pkgutil.resolve_name(target)
    except Exception as error:  # The module is the user's, and may raise anything.
        raise UsageError(f"{group}._target_={target}: cannot be imported: {error}") from error
    if not (isinstance(found, type) and issubclass(found, kinds)) or inspect.isabstract(found):
        raise UsageError(
            f"{group}._target_={target}: should be a complete {kinds[0].__name__} class"
        )
    for key, value in values.items():
        if isinstance(value, dict) and "_target_" in value:
            values[key] = _component(kinds, f"{group}.{key}", value)
    return _validated(found, values, f"{group}.")
