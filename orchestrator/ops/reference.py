"""The right values of an output, and how far a kernel may be from them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.mask import Pair

Lines = NDArray[np.intp]  # Some rows or some columns.
Upload = Callable[[np.ndarray], Any]  # Copies to the device.
# Of the relative norm error overall; one block may have twice as much. Rounding the output costs
# at most half of this in the 16-bit types. TF32 errs by 3e-4, so it fails as float32.
TOLERANCE = {"float32": 3e-5, "float16": 1e-3, "bfloat16": 8e-3}
FLOAT64_TOLERANCE = 1e-12


class Reference(NamedTuple):
    """The right values of one output, computed a part at a time so that memory stays bounded."""

    # The dense output at a run of rows and any columns, for some matrices of one layout.
    at: Callable[[slice, Lines, Lines], Any]
    scale: float  # The typical magnitude of an output element, for inputs of unit variance.
    narrows_itself: bool = False  # To what the mask keeps, however many rows it is asked for.
    has_infinities: bool = False  # As the log-sum-exp of no scores is. A kernel must have them too.
    # Where elements are differences: the squares of what cancels, as a stack of matrices or of
    # columns. They count toward the norm that an error is held against.
    terms: Any = None
    # For an output by entry: a run of entries, for some repeats. It ignores the rows.
    at_entries: Callable[[slice, Lines, Lines], Any] | None = None


def whole_reference(whole: Any, upload: Upload) -> Reference:
    """From an output that is computed at once, as a stack of matrices."""

    def at(matrices: slice, rows: Lines, columns: Lines) -> Any:
        return whole[matrices, upload(rows)][:, :, upload(columns)]

    squares = (whole * 1.0) ** 2
    finite = squares[squares < math.inf]  # With hard inputs, not all need be.
    scale = math.sqrt(finite.mean()) if len(finite) else 1
    return Reference(at, scale, has_infinities=len(finite) < math.prod(whole.shape))


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """A tensor of any rank as a stack of one matrix, whose columns are its last axis."""
    return 1, math.prod(shape[:-1]), math.prod(shape[-1:])


def unmasked_block(rows: int) -> Pair:
    """The 256 elements that the check judges together, in a matrix of so many rows."""
    return min(rows, 16), 256 // min(rows, 16)
