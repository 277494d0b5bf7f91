"""Evaluates a user's rule of (head, i, j), as if it were asked for each element alone."""

import contextlib
import copy
import enum
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.build import from_strips
from orchestrator.masks.mask import Grid, Mask, Pair, Stack, grid_shape
from orchestrator.util.devices import usable_cpus
from orchestrator.util.errors import UsageError

MOST_VALUES = 2**39
_MOST_SCALAR_CALLS = 2**25
# In a small tile, a rule's temporaries stay in the caches. But the more threads there are, the
# longer each must work between its turns at Python's lock.
_TILE_ELEMENTS, _MOST_TILE_ELEMENTS = 2**17, 2**20  # The former is for each thread.
_TILED_STRIP_ELEMENTS = 2**23
# How many single elements are held against the answers for arrays, over all heads and at least.
_SPOT_CHECKS, _SPOT_CHECKS_PER_HEAD = 1024, 96
_RUN = 8  # Rows in a trial call.
_REPEATS = 256  # The side of a grid of one element, which shows whether a rule draws at random.
_ONE_ANSWER = "it gave one answer for a whole grid: return an array with an answer for each i and j"

Positions = NDArray[np.int64]


class Rule:
    """A function with its keyword arguments. No call sees what another did to its arguments."""

    def __init__(self, function: Callable[..., Any], args: dict[str, Any]) -> None:
        self._function, self._given, self._args = function, args, copy.deepcopy(args)
        self.takes_tensors = False

    def __call__(self, head: Any, i: Any, j: Any) -> Any:
        if self._args != self._given:
            self._args = copy.deepcopy(self._given)
        return self._function(head, i, j, **self._args)

    def on_arrays(self, head: Any, rows: Positions, columns: Positions) -> Grid | None:
        """One call's answer for a grid, or None if that is a single answer for all of it."""
        head = np.int64(head) if isinstance(head, int) else head
        answer = np.asarray(self._on_grid(head, rows[:, None], columns[None, :]))
        if answer.size == 1 and (answer.ndim < 2 or min(len(rows), len(columns)) > 1):
            return None
        grid = len(rows), len(columns)
        try:
            return np.broadcast_to(booleans(answer), grid)
        except ValueError:
            message = f"its answer for a grid of shape {grid} has the shape {answer.shape}"
            raise UsageError(message) from None

    def on_tiles(self, head: int, rows: Positions, columns: Positions, width: int) -> Grid | None:
        """The same from a call for each so many columns."""
        kept = np.empty((len(rows), len(columns)), dtype=bool)
        for left in range(0, len(columns), width):
            if (tile := self.on_arrays(head, rows, columns[left : left + width])) is None:
                return None
            kept[:, left : left + width] = tile
        return kept

    def on_integers(self, head: int, rows: Positions, columns: Positions) -> Grid:
        """The same from a call for each element."""
        kept, across = np.empty((len(rows), len(columns)), dtype=bool), columns.tolist()
        for line, i in zip(kept, rows.tolist(), strict=True):
            line[:] = booleans(np.array([self(head, i, j) for j in across])).reshape(-1)
        return kept

    def _on_grid(self, head: Any, i: Positions, j: Positions) -> Any:
        """A body of torch's ops may refuse NumPy's arrays, and from then on gets tensors."""
        torch: Any = sys.modules.get("torch")
        if self.takes_tensors:
            return self(head, torch.tensor(i), torch.tensor(j))
        try:
            return self(head, i.copy(), j.copy())
        except Exception:
            if isinstance(head, _NoHead):
                raise
            with contextlib.suppress(Exception):  # The first error says more.
                answer = self(head, torch.tensor(i), torch.tensor(j))
                self.takes_tensors = True
                return answer
            raise


class _Style(enum.Enum):
    ARRAYS = enum.auto()
    INTEGERS = enum.auto()
    ONE_DRAW = enum.auto()  # It takes arrays, but draws one random number for all their elements.


def evaluate(
    rule: Rule,
    shape: Pair,
    block: Pair,
    stack: Stack,
    first: int = 0,
    is_pure: Callable[[], bool] = lambda: False,
) -> Mask:
    """Row 0 of the mask is the rule's i = `first`. A rule that `is_pure` runs on all cores."""
    grid_shape(shape, block, 1, stack.most_blocks)
    check_count(1, shape, MOST_VALUES)
    rows, columns = np.arange(first, first + shape[0]), np.arange(shape[1])
    layouts = 1 if _ignores_head(rule, rows, columns) else stack.heads
    grid_shape(shape, block, layouts, stack.most_blocks)
    check_count(layouts, shape, MOST_VALUES)
    checks = max(_SPOT_CHECKS_PER_HEAD, _SPOT_CHECKS // layouts)
    styles = [_style(rule, head, rows, columns, checks) for head in range(layouts)]
    if rule.takes_tensors and _ignores_head(rule, rows, columns):
        layouts, styles = 1, styles[:1]
    # A trial doesn't reach every branch of a rule for integers, and may miss a draw in some heads.
    if styles == [_Style.INTEGERS] or _Style.ONE_DRAW in styles:
        styles = [_Style.INTEGERS] * stack.heads
    check_count(styles.count(_Style.INTEGERS), shape, _MOST_SCALAR_CALLS)
    is_large = layouts * shape[0] * shape[1] > _TILED_STRIP_ELEMENTS
    is_free = is_large and set(styles) == {_Style.ARRAYS} and is_pure()
    height = min(shape[0], max(block[0], _TILED_STRIP_ELEMENTS // shape[1]))
    width = max(64, min(_TILE_ELEMENTS * usable_cpus(), _MOST_TILE_ELEMENTS) // height)
    if not (is_free and all(_takes_tiles(rule, h, rows, columns, width) for h in range(layouts))):
        width = 0

    def elements(head: int, some: slice) -> Grid:
        if styles[head] is _Style.INTEGERS:
            return rule.on_integers(head, rows[some], columns)
        if (kept := rule.on_tiles(head, rows[some], columns, width or shape[1])) is None:
            raise UsageError(_ONE_ANSWER)
        return kept

    if width:
        # Once glibc has freed so large an array, it keeps twice as much for reuse. Otherwise it
        # would return each tile's temporaries to the system, and that would double the time.
        np.empty(31 << 20, dtype=np.uint8)
    threads, at_once = usable_cpus() if is_free else 1, _TILED_STRIP_ELEMENTS if width else 0
    return from_strips(shape, block, len(styles), elements, 1, threads, at_once)


def _takes_tiles(rule: Rule, head: int, rows: Positions, columns: Positions, width: int) -> bool:
    """Whether it gives the same for a part of a row as for the whole."""
    try:
        for run in _trial_runs(rows):
            whole, tiled = (rule.on_tiles(head, run, columns, w) for w in (len(columns), width))
            if tiled is None or whole is None or not np.array_equal(whole, tiled):
                return False
    except Exception:
        return False
    return True


def check_count(layouts: int, shape: Pair, limit: int) -> None:
    if layouts * shape[0] * shape[1] > limit:
        advice = "write it for NumPy arrays (&, |, np.where) and return an array, "
        raise UsageError(
            f"it would be asked for {layouts} x {shape[0]} x {shape[1]} values, and the limit is "
            f"{limit:,}: {advice * (limit < MOST_VALUES)}set unit=block or use a smaller problem"
        )


def booleans(answer: np.ndarray) -> Grid:
    whole = answer.dtype.kind in "iu"
    if answer.dtype != bool and not (whole and ((answer == 0) | (answer == 1)).all()):
        raise UsageError(f"it should return true or false, and gave values of {answer.dtype}")
    return answer.astype(bool, copy=False)


def _trial_runs(rows: Positions) -> list[Positions]:
    """The first rows, some in the middle and the last."""
    last = max(0, len(rows) - _RUN)
    return [rows[top : top + _RUN] for top in sorted({0, last // 2, last})]


class _NoHead:
    """A head that fails whatever is done with it."""

    def _fail(self, *_: object, **__: object) -> NoReturn:
        raise TypeError

    __eq__ = __ne__ = __hash__ = __bool__ = __array__ = __str__ = __format__ = _fail


def _ignores_head(rule: Rule, rows: Positions, columns: Positions) -> bool:
    try:
        return all(rule.on_arrays(_NoHead(), run, columns) is not None for run in _trial_runs(rows))
    except Exception:  # Any other fault shows again with a real head.
        return False


def _style(rule: Rule, head: int, rows: Positions, columns: Positions, checks: int) -> _Style:
    runs, rng = _trial_runs(rows), np.random.default_rng(head)
    for run in runs:
        try:
            kept = rule.on_arrays(head, run, columns)
        except UsageError:
            raise
        except (TypeError, ValueError):  # As from `if`, `and` or `math` on an array.
            rule.on_integers(head, run[:1], columns[:1])
            return _Style.INTEGERS
        except Exception:
            if not _takes_integers(rule, head, run[:1], columns[:1]):
                raise
            return _Style.INTEGERS
        if kept is None:
            if not _takes_integers(rule, head, run[:1], columns[:1]):
                raise UsageError(_ONE_ANSWER)
            return _Style.INTEGERS
        if spot := _unlike_alone(rule, head, run, kept, checks // len(runs), rng):
            return _explained(rule, head, *spot)
    return _Style.ARRAYS


def _takes_integers(rule: Rule, head: int, rows: Positions, columns: Positions) -> bool:
    try:
        rule(head, int(rows[0]), int(columns[0]))
    except Exception:
        return False
    return True


def _unlike_alone(
    rule: Rule, head: int, run: Positions, kept: Grid, count: int, rng: np.random.Generator
) -> Pair | None:
    """An element that gets another answer alone than it has in `kept`, the answer for the run."""
    width = kept.shape[1]
    lines = rng.integers(len(run), size=count)
    # Masks have most of their detail near the diagonal and in the first columns.
    steps = (width ** rng.random(count)).astype(np.int64) - 1
    places = [run[lines] - steps, run[lines] + steps, steps, rng.integers(width, size=count)]
    across = np.choose(np.arange(count) % len(places), places) % width
    for line, j in zip(lines, across, strict=True):
        try:
            alone = rule.on_arrays(head, run[[line]], np.array([j]))
        except Exception:  # It needs whole rows, so it was written for arrays.
            return None
        if alone is not None and alone[0, 0] != kept[line, j]:
            return int(run[line]), int(j)
    return None


def _explained(rule: Rule, head: int, i: int, j: int) -> _Style:
    """For a rule whose answer at (i, j) differed between two calls."""
    rows, columns = np.full(_REPEATS, i), np.full(_REPEATS, j)
    if not _takes_integers(rule, head, rows, columns):
        return _Style.ARRAYS
    together = rule.on_arrays(head, rows, columns)
    if together is not None and together.any() != together.all():
        return _Style.ARRAYS  # It draws for each element.
    apart = rule.on_integers(head, rows, columns)
    if apart.any() != apart.all():
        return _Style.ONE_DRAW
    raise UsageError(
        f"its answer at i={i}, j={j} depends on the other elements of the arrays that it gets, "
        "as with np.any or np.max over them: combine conditions with & and |, "
        "and pass sizes through args"
    )
