"""The function `baseline` beside a user's expression."""

from orchestrator.backends.library.custom import bind

__all__ = ["bind"]
