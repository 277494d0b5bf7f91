"""A user's own function of (head, i, j). It runs on the driver only."""

import functools
import pkgutil
import runpy
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from orchestrator.errors import UsageError
from orchestrator.masks.base import MaskSource
from orchestrator.masks.build import from_layout, from_strips
from orchestrator.masks.mask import Grid, Mask, Pair, grid_shape

_MOST_VALUES = 2**35
_MOST_SCALAR_CALLS = 2**25

Rule = Callable[[Any, Any, Any], Any]


class Function(MaskSource):
    function: str  # FILE.py:NAME or MODULE:NAME.
    unit: Literal["element", "block"]
    args: dict[str, Any]

    def mask(self, shape: Pair, block: Pair, heads: int = 1) -> Mask:
        return _mask(self, shape, block, heads)


@functools.cache  # A sweep keeps one answer, even if the function has chance in it or is edited.
def _mask(source: Function, shape: Pair, block: Pair, heads: int) -> Mask:
    try:
        rule = functools.partial(_load(source.function), **source.args)
        if source.unit == "element":
            return _evaluate(rule, shape, block, heads)
        layout = _evaluate(rule, grid_shape(shape, block)[1:], (1, 1), heads)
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
    if place.endswith(".py"):
        found = runpy.run_path(str(Path(place).expanduser())).get(attribute)
    else:
        found = pkgutil.resolve_name(name)
    if not callable(found):
        raise UsageError(f"{place} has no function {attribute}")
    return found  # type: ignore[no-any-return]


def _evaluate(rule: Rule, shape: Pair, block: Pair, heads: int) -> Mask:
    grid_shape(shape, block)
    columns = np.arange(shape[1])[None, :]
    corner = np.arange(min(2, shape[0]))[:, None], columns[:, :2]
    limit = _MOST_VALUES
    if (answer := _attempt(rule, np.arange(heads)[:, None, None], *corner)) is not None:
        heads = heads if np.ndim(answer) == 3 else 1  # The head's axis shows if it is used.
    elif any(_attempt(rule, head, *corner) is None for head in range(heads)):
        rule, limit = np.vectorize(rule), _MOST_SCALAR_CALLS
    if heads * shape[0] * shape[1] > limit:
        advice = "" if limit == _MOST_VALUES else "write it for NumPy arrays (&, |, np.where), "
        raise UsageError(
            f"it would be asked for {heads} x {shape[0]} x {shape[1]} values, and the limit is "
            f"{limit:,}: {advice}set unit=block or use a smaller problem"
        )

    def strip(head: int, rows: slice) -> Grid:
        kept = np.asarray(rule(np.int64(head), np.arange(rows.start, rows.stop)[:, None], columns))
        if kept.dtype != bool and not (kept.dtype.kind in "iu" and np.isin(kept, (0, 1)).all()):
            raise UsageError(f"it should return true or false, and gave values of {kept.dtype}")
        return np.broadcast_to(kept, (rows.stop - rows.start, shape[1]))

    return from_strips(shape, block, heads, strip)


def _attempt(rule: Rule, *arguments: Any) -> Any:
    """The answer, or None if the rule can't take these arrays."""
    try:
        return rule(*arguments)
    except (TypeError, ValueError):
        return None
