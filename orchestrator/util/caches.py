"""Caches of what was read from users' files. A sweep sees one state of each, the next a new one."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_CACHES: list[Any] = []


def per_sweep(function: F, most: int | None = None) -> F:
    _CACHES.append(cached := functools.lru_cache(most)(function))
    return cast(F, cached)


def forget() -> None:
    for cache in _CACHES:
        cache.cache_clear()
