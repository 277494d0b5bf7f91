"""What a mask's array means: its axes, and whether it holds weights or terms added to scores."""

from dataclasses import dataclass

import numpy as np

from orchestrator.masks.mask import Grid
from orchestrator.util.errors import UsageError

_LONGEST_SIDE = 2**30


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """An array with one axis is one row."""
    if not shape or 0 in shape or max(shape) > _LONGEST_SIDE:
        raise UsageError(
            f"its shape is {shape}, and a mask has rows and columns, "
            f"from 1 to {_LONGEST_SIDE:,} of each"
        )
    return (1, *shape)[-2], shape[-1]


def with_four_axes(array: np.ndarray, index: int | list[int] | None) -> np.ndarray:
    """(batch, heads, rows, columns), after `index` has picked from the first axes."""
    picks = [index] if isinstance(index, int) else index or []
    if len(picks) > max(0, array.ndim - 2) or any(map(int.__ge__, picks, array.shape)):
        raise UsageError(f"index={index} is outside the leading axes of its shape {array.shape}")
    rest: np.ndarray = array[tuple(picks)]
    if max(rest.shape[:-4], default=1) > 1:
        raise UsageError(
            f"its shape {array.shape} has an axis before (batch, heads, rows, columns): "
            f"pick from it, as with index={str([*picks, 0]).replace(' ', '')}"
        )
    return rest.reshape((1, 1, 1, *rest.shape)[-4:])


def refuse_a_row_for_each_sequence(shape: tuple[int, int], asked: int, batch: int) -> None:
    """(batch, keys) is how transformers has its padding, and SDPA would take its rows for queries.

    `shape` is the array's, and `asked` is the op's number of queries.
    """
    rows, columns = shape
    if 1 < rows == batch != asked and rows < columns:
        raise UsageError(
            f"the mask has {rows} rows, one for each sequence of the batch, and op.q_len is "
            f"{asked}. Key padding has the shape (batch, 1, 1, keys). If its rows are queries, "
            f"set op.q_len={rows}"
        )


# Swin drops with -100. Other models take -1e4, -1e9, the lowest finite value or -inf.
LARGE_NEGATIVE = -100
# From here down, a value might drop a score.
_DOUBTFUL = -10
# A bias is taken to reach at least this far below zero, or that far if -inf does the dropping.
_BIAS_REACH, _BIAS_REACH_BESIDE_INF = 32, 4096
_AT_ONCE = 2**22

HOW_TO_SETTLE = (
    "set the mask's key additive=true if it is added to scores, "
    "or additive=false if every element that is not zero is kept"
)


@dataclass(frozen=True)
class Reading:
    """The rule that tells an array's kept elements from its dropped ones."""

    cutoff: float | None = None  # If it is additive, the values up to this one are dropped.
    invert: bool = False
    biased: bool = False  # It is additive, and its kept values differ.

    def keeps(self, values: np.ndarray) -> Grid:
        if self.cutoff is None:
            return np.asarray((values != 0) != self.invert)
        return values > np.float64(self.cutoff)


def reading_of(
    values: np.ndarray, additive: bool | None, invert: bool, sparse: bool = False
) -> Reading:
    """`additive` and `invert` are the user's keys. Being additive implies `invert`.

    `sparse` says that these are a sparse matrix's values, which are seldom anything but weights.
    """
    if values.dtype.kind not in "biufc":
        raise UsageError(f"it holds {values.dtype}, and a mask needs numbers or booleans")
    if values.dtype.kind in "fc" and np.isnan(values).any():
        raise UsageError("it holds NaN, which says neither kept nor dropped")
    if additive and values.dtype.kind in "bc":
        raise UsageError(
            f"additive=true, but it holds {values.dtype}: where true means dropped, set invert=true"
        )
    if additive is False or (additive is None and values.dtype.kind not in "if"):
        return Reading(invert=invert)
    low, high = float(values.min()), float(values.max())
    one_negative = low < 0 and high <= 0 and not ((values != 0) & (values != values.min())).any()
    if additive or low == -np.inf or (one_negative and low <= LARGE_NEGATIVE):
        return Reading(low) if one_negative and low <= _DOUBTFUL else _additive(values, low)
    if one_negative:
        doubtful = low <= _DOUBTFUL and not invert
    elif low < 0 and high <= 0:
        # Such as ALiBi, or the sum of two masks. The latter reads the same either way if inverted.
        only_large = not ((values < 0) & (values > np.float64(_DOUBTFUL))).any()
        doubtful = not invert if only_large else not sparse
    else:  # Such as a bias with -1e9 where it drops.
        doubtful = not sparse and low <= -_BIAS_REACH and low < -4 * high
    if doubtful:
        raise UsageError(
            f"its values from {low:g} to {high:g} could be weights or an additive mask: "
            f"{HOW_TO_SETTLE}"
        )
    return Reading(invert=invert)


def differ(values: np.ndarray, among: Grid) -> bool:
    """Whether the chosen values are not all the same."""
    return bool((among & (values != values.flat[among.argmax()])).any())


def _additive(values: np.ndarray, low: float) -> Reading:
    """A bias fills each power of two down to its lowest value. What drops lies beyond a gap."""
    filled = _filled_powers(values)
    reaches = (_BIAS_REACH, _BIAS_REACH_BESIDE_INF) if low == -np.inf else (_BIAS_REACH,)
    for reach in reaches:
        while reach.bit_length() in filled:
            reach *= 2
        cutoff = -float(min(reach, 2**1023))
        if not differ(values, Reading(cutoff).keeps(values)):
            return Reading(cutoff)
    return Reading(cutoff, biased=True)


def _filled_powers(values: np.ndarray) -> set[int]:
    """The bit lengths of the magnitudes of the finite values far below zero."""
    found: set[int] = set()
    flat = values.ravel(order="K")
    for start in range(0, flat.size, _AT_ONCE):
        some = flat[start : start + _AT_ONCE]
        _, lengths = np.frexp(some[(some <= np.float64(-_BIAS_REACH)) & np.isfinite(some)])
        found.update(np.flatnonzero(np.bincount(lengths)).tolist())
    return found
