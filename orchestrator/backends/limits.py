"""Refuses a kernel that needs more than its GPU has, before a launch can fail."""

from collections.abc import Iterable

from orchestrator.util.errors import StageError, Status


def require_within(needs: Iterable[tuple[int, int, str]], arch: str) -> None:
    """Each is the amount that it needs, the limit, and what these count."""
    for needed, limit, what in needs:
        if needed > limit:
            message = f"it needs {needed:,} {what}, and {arch} has {limit:,}"
            raise StageError(Status.UNSUPPORTED, message)
