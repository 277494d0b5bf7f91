"""Validates composed configs into records."""

import inspect
import pkgutil
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import ValidationError

from orchestrator.backends.base import Backend
from orchestrator.component import Component, Settings
from orchestrator.config.compose import Composed
from orchestrator.config.messages import of_validation
from orchestrator.errors import UsageError
from orchestrator.masks.base import Pattern
from orchestrator.ops.base import Op
from orchestrator.planning.base import Planner
from orchestrator.point import Options, Request
from orchestrator.sweep import SweepSettings
from orchestrator.tuning.base import Tuner

S = TypeVar("S", bound=Settings)
C = TypeVar("C", bound=Component)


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
    assert first
    return first, requests


def _request(job: Composed) -> Request:
    # Top-level keys of the user's own, added with +, are variables to interpolate.
    return Request(
        options=_pick(Options, job.config),
        op=_component(Op, "op", job.config),
        mask=_component(Pattern, "mask", job.config),
        backend=_component(Backend, "backend", job.config),
        plan=_component(Planner, "plan", job.config),
        tuning=_component(Tuner, "tuning", job.config),
        choices=job.choices,
        swept=job.swept,
        config=job.config,
    )


def _pick(record: type[S], config: dict[str, Any]) -> S:
    return _validated(record, {key: config[key] for key in record.model_fields if key in config})


def _validated(record: type[S], values: dict[str, Any], prefix: str = "") -> S:
    try:
        return record.model_validate(values)
    except ValidationError as error:
        raise UsageError(of_validation(error, prefix)) from error


def _component(kind: type[C], group: str, config: dict[str, Any]) -> C:
    section = config.get(group)
    if not isinstance(section, dict) or not isinstance(section.get("_target_"), str):
        raise UsageError(f"{group} needs a config with a _target_")
    values = dict(section)
    target = values.pop("_target_")
    try:
        found = pkgutil.resolve_name(target)
    except Exception as error:  # The module is the user's, and may raise anything.
        raise UsageError(f"{group}._target_={target}: cannot be imported: {error}") from error
    if not (isinstance(found, type) and issubclass(found, kind)) or inspect.isabstract(found):
        raise UsageError(f"{group}._target_={target}: should be a complete {kind.__name__} class")
    return _validated(found, values, f"{group}.")
