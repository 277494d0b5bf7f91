"""Lets work say which of its parts is running, so that a crash costs that part alone."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.util.errors import Failure

listeners: list[Callable[[int | None], None]] = []


@dataclass(frozen=True)
class Crash:
    """Work that ended before it had a value."""

    failure: Failure
    part: int | None = None  # The one that was running.


def running(part: int | None) -> None:
    for listener in listeners:
        listener(part)
