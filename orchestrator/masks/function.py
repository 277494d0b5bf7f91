"""A user's own function of (head, i, j). It runs on the driver only."""

import functools
import pkgutil
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from orchestrator.errors import UsageError
from orchestrator.masks.base import MaskSource
from orchestrator.masks.build import from_layout
from orchestrator.masks.mask import Mask, Pair, grid_shape
from orchestrator.masks.rules import Rule, evaluate
from orchestrator.sources import run_file


class Function(MaskSource):
    function: str  # FILE.py:NAME or MODULE:NAME.
    unit: Literal["element", "block"]
    args: dict[str, Any]

    def mask(self, shape: Pair, block: Pair, heads: int = 1) -> Mask:
        return _mask(self, shape, block, heads, 0)

    def from_row(self, first: int, shape: Pair, block: Pair, heads: int = 1) -> Mask:
        if self.unit == "block":
            return super().from_row(first, shape, block, heads)
        return _mask(self, shape, block, heads, first)


@functools.cache  # A sweep keeps one answer, even if the function has chance in it or is edited.
def _mask(source: Function, shape: Pair, block: Pair, heads: int, first: int) -> Mask:
    try:
        rule = Rule(_load(source.function), source.args)
        if source.unit == "element":
            return evaluate(rule, shape, block, heads, first)
        layout = evaluate(rule, grid_shape(shape, block)[1:], (1, 1), heads)
        return from_layout(shape, block, layout.blocks, block)
    except UsageError as error:
        raise UsageError(f"mask function {source.function}: {error}") from error
    except (Exception, SystemExit) as error:  # The code is the user's, and may raise anything.
        name = Path(source.function.rpartition(":")[0]).name
        own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.endswith(name)]
        place = f", line {own[-1].lineno}" if own else ""
        message = f"mask function {source.function}{place}: {type(error).__name__}: {error}"
        raise UsageError(message) from error


@functools.cache
def _load(name: str) -> Callable[..., Any]:
    place, colon, attribute = name.rpartition(":")
    if not colon:
        raise UsageError("expected FILE.py:NAME or MODULE:NAME")
    is_file = place.endswith(".py")
    found = run_file(place).get(attribute) if is_file else pkgutil.resolve_name(name)
    if not callable(found):
        raise UsageError(f"{place} has no function {attribute}")
    return found  # type: ignore[no-any-return]
