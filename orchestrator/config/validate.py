"""Validates composed configs into records."""

import inspect
import pkgutil
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import ValidationError

from orchestrator.backends.base import Backend
from orchestrator.component import Component, Settings, of_validation
from orchestrator.config.arguments import MASK_KEYS
from orchestrator.config.compose import Composed
from orchestrator.errors import UsageError
from orchestrator.masks.base import MaskSource
from orchestrator.ops.base import Op
from orchestrator.planning.base import Planner
from orchestrator.point import Options, Request
from orchestrator.strategies.base import Strategy
from orchestrator.sweep import SweepSettings
from orchestrator.tuning.base import Tuner

S = TypeVar("S", bound=Settings)


def validate(jobs: Iterable[Composed]) -> tuple[SweepSettings, list[Request]]:
    requests: list[Request] = []
    first: SweepSettings | None = None
    for job in jobs:
        requests.append(_request(job))
        settings = _pick(SweepSettings, job.config)
        first = first or settings
        for key in SweepSettings.model_fields:
            if getattr(settings, key) != getattr(first, key):
                raise UsageError(f"{key} holds for the whole sweep, and cannot be swept")
    if first is None:
        raise UsageError("the sweep has no points")
    return first, requests


def _request(job: Composed) -> Request:
    # Top-level keys of the user's own, added with +, are variables to interpolate.
    config = job.config
    options, op = _pick(Options, config), _component((Op,), "op", config.get("op"))
    groups = ["mask", *(group for group in MASK_KEYS if group in config)]
    masks = {group: _component((MaskSource,), group, config.get(group)) for group in groups}
    fitted = op.fitted(masks)
    return Request(
        options=options,
        op=op.model_copy(update=fitted),
        fitted=fitted,
        masks=masks,
        backend=_component((Backend,), "backend", config.get("backend")),
        plan=_component((Planner, Strategy), "plan", config.get("plan")),
        tuning=_component((Tuner,), "tuning", config.get("tuning")),
        choices=job.choices,
        swept=job.swept,
        config=config,
    )


def _pick(record: type[S], config: dict[str, Any]) -> S:
    return _validated(record, {key: config[key] for key in record.model_fields if key in config})


def _validated(record: type[S], values: dict[str, Any], prefix: str = "") -> S:
    try:
        return record.model_validate(values)
    except ValidationError as error:
        raise UsageError(of_validation(error, prefix)) from error


def _component(kinds: tuple[type[Component], ...], group: str, section: object) -> Any:
    """A section inside it with a `_target_` of its own is a part, and of the same kind."""
    if not isinstance(section, dict) or not isinstance(section.get("_target_"), str):
        raise UsageError(f"{group} needs a config with a _target_")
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
