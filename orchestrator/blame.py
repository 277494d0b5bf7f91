"""Lets work say which of its parts it is at, so that a crash costs that part alone."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.errors import Failure

listeners: list[Callable[[int | None], None]] = []


@dataclass(frozen=True)
class Crash:
    """Work that ended before it had a value."""

    failure: Failure
    suspect: int | None = None


def suspect(part: int | None) -> None:
    for listener in listeners:
        listener(part)
