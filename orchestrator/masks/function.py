"""A user's own function of (head, i, j). It runs on the driver only."""

import pkgutil
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from orchestrator.masks.base import MaskSource
from orchestrator.masks.build import from_layout
from orchestrator.masks.mask import Mask, Pair, grid_shape
from orchestrator.masks.rules import Rule, evaluate
from orchestrator.util.caches import per_sweep
from orchestrator.util.errors import UsageError
from orchestrator.util.sources import run_file


class Function(MaskSource):
    """The rule is named in a config, or comes from Python as `callable`."""

    function: str  # FILE.py:NAME or MODULE:NAME.
    unit: Literal["element", "block"]
    args: dict[str, Any]
    callable: Any = Field(default=None, exclude=True)

    def mask(self, shape: Pair, block: Pair, heads: int = 1) -> Mask:
        return _mask(self, shape, block, heads, 0)

    def from_row(self, first: int, shape: Pair, block: Pair, heads: int = 1) -> Mask:
        if self.unit == "block":
            return super().from_row(first, shape, block, heads)
        return _mask(self, shape, block, heads, first)


@per_sweep  # A sweep keeps one answer, even if the function draws at random or is edited.
def _mask(source: Function, shape: Pair, block: Pair, heads: int, first: int) -> Mask:
    try:
        rule = Rule(source.callable or _load(source.function), source.args)
        if source.unit == "element":
            return evaluate(rule, shape, block, heads, first)
        layout = evaluate(rule, grid_shape(shape, block)[1:], (1, 1), heads)
        return from_layout(shape, block, layout.blocks, block)
    except UsageError as error:
        raise UsageError(f"mask function {source.function}: {error}") from error
    except (Exception, SystemExit) as error:  # The code is the user's, and may raise anything.
        name = Path(source.function.rpartition(":")[0]).name
        name = name or getattr(getattr(source.callable, "__code__", None), "co_filename", "?")
        own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.endswith(name)]
        place = f", line {own[-1].lineno}" if own else ""
        message = f"mask function {source.function}{place}: {type(error).__name__}: {error}"
        raise UsageError(message) from error


@per_sweep
def _load(name: str) -> Callable[..., Any]:
    place, colon, attribute = name.rpartition(":")
    if not colon:
        raise UsageError("expected FILE.py:NAME or MODULE:NAME")
    is_file = place.endswith(".py")
    found = run_file(place).get(attribute) if is_file else pkgutil.resolve_name(name)
    if not callable(found):
        raise UsageError(f"{place} has no function {attribute}")
    return found  # type: ignore[no-any-return]
