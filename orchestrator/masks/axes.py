"""What the axes of a mask's array stand for. A mask may differ by head, but not by sequence."""

from typing import Any

from numpy.typing import NDArray

from orchestrator.util.errors import UsageError

_LONGEST_SIDE = 2**30
_REPEAT_THE_ROW = "repeat one sequence's row for each query, to the shape (queries, keys)"


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) == 1:
        raise UsageError(
            f"its shape is {shape}, and a mask has rows and columns. "
            f"A key-padding row is not supported: {_REPEAT_THE_ROW}"
        )
    if not shape or 0 in shape or max(shape) > _LONGEST_SIDE:
        raise UsageError(
            f"its shape is {shape}, and a mask has rows and columns, "
            f"from 1 to {_LONGEST_SIDE:,} of each"
        )
    return shape[-2], shape[-1]


def by_heads(array: NDArray[Any], index: int | list[int] | None) -> NDArray[Any]:
    """(heads, rows, columns), after `index` has picked from the first axes."""
    picks = [index] if isinstance(index, int) else index or []
    if len(picks) > array.ndim - 2 or any(map(int.__ge__, picks, array.shape)):
        raise UsageError(f"index={index} is outside the leading axes of its shape {array.shape}")
    rest: NDArray[Any] = array[tuple(picks)]
    if max(rest.shape[:-3], default=1) == 1:
        return rest.reshape(-1, *rest.shape[-2:])
    if rest.shape[-3:-1] == (1, 1):
        raise UsageError(
            f"its shape {array.shape} is that of a key-padding row for each sequence of a batch, "
            f"and masks have no batch axis: {_REPEAT_THE_ROW}"
        )
    raise UsageError(
        f"its shape {array.shape} has a batch or layer axis before the heads, and masks have no "
        f"batch axis: pick one, as with index={str([*picks, 0]).replace(' ', '')}, "
        "or give the shape (heads, rows, columns) if the mask differs by head"
    )


def refuse_key_padding(shape: tuple[int, int], asked: int, key: str, batch: int = 1) -> None:
    """A file of scores with one row, or one for each sequence, is not for so few queries.

    `shape` is the file's, and `asked` is the number of queries in the op's `key`.
    """
    rows, columns = shape
    if rows in (1, batch) and rows != asked and rows < columns:
        found = "one row" if rows == 1 else f"{rows} rows, one for each sequence of the batch"
        raise UsageError(
            f"the mask has {found}, and {key} is {asked}. A key-padding row is not supported: "
            f"{_REPEAT_THE_ROW}. If its rows are queries, set {key}={rows}"
        )
