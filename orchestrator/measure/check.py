"""Compares each whole output with the op's float64 reference."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orchestrator.measure.bench import Bench
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.reference import Lines, Reference, as_matrix, unmasked_block, whole_reference
from orchestrator.planning.planners import Layout
from orchestrator.util.errors import StageError, Status, UsageError

# A few elements can be near zero by cancellation, so an error is held against at least this
# share of their typical size.
_SMALLEST_NORM = 0.25
_STRIP_ROWS, _MOST_STRIP_ROWS = 256, 4096
_PIECE_ELEMENTS = 2**22
_MOST_STRIP_ELEMENTS = 2**26  # Past this, a matrix's strip is cut into ranges of columns.
_KEPT_SHARE = 0.25  # Of the free memory, for a reference that is kept.


@dataclass(frozen=True)
class _Piece:
    """Some blocks of some matrices, as (matrices, blocks, block rows, block columns)."""

    matrices: range
    rows: Lines
    columns: Lines
    expected: Array
    norms: Array  # What each block's squared error is held against.
    place: tuple[slice, ...]  # In the output.
    cut: tuple[tuple[int, ...], Array, Array]  # How its blocks are taken from whole rows.
    has_infinities: bool

    def errors(self, actual: Array) -> Array:
        """Each block's squared error."""
        with np.errstate(invalid="ignore", over="ignore"):
            differences = actual - self.expected
            if self.has_infinities:
                differences[actual == self.expected] = 0
            return (differences**2).sum((2, 3))

    def allows(self, errors: Array, tolerance: float) -> Array:
        return errors <= (2 * tolerance) ** 2 * self.norms  # False for NaN.


def checks_of(
    bench: Bench,
    problem: Problem,
    layout: Layout,
    inputs: dict[str, Array],
    keep: bool = False,
    gain: float = 1,
) -> dict[str, "Check"]:
    """One for each output. With these inputs an output is `gain` times as large as usual."""
    given, names = problem.op.reference(problem, inputs, bench.host.upload), list(problem.outputs)
    given = given if isinstance(given, Mapping) else {names[0]: given}
    if given.keys() != set(names):
        raise UsageError(f"the reference gives {', '.join(given)}, not {', '.join(names)}")
    return {name: Check(bench, problem, name, layout, given[name], keep, gain) for name in names}


class Check:
    """Judges what any number of kernels give for one output.

    With `keep`, they share one copy of the reference's values, if that fits.
    """

    def __init__(
        self,
        bench: Bench,
        problem: Problem,
        name: str,
        layout: Layout,
        reference: Reference | Array,
        keep: bool,
        gain: float,
    ) -> None:
        op, operand = problem.op, problem.operands[name]
        self._bench, self._problem, self._gain, self.dtype = bench, problem, gain, operand.dtype
        self._prefix = f"{name}: " if len(problem.outputs) > 1 else ""
        self._layout, self._layouts = layout, problem.layouts
        self._shape, self._block = op.output_shape(), op.output_block(problem)
        # Neither a mask nor a plan reaches a further output, or one of a user's kernel.
        if name != next(iter(problem.outputs)) or op.family == "custom":
            self._layout, self._layouts, self._shape = Layout.MATRIX, 1, as_matrix(operand.shape)
            self._block = unmasked_block(self._shape[1])
        if self._layout is Layout.ENTRIES:  # Each repeat is then one long row.
            assert reference.at_entries
            repeats, entries, *_ = layout.shape(problem)
            self._layout, self._layouts, self._shape = Layout.MATRIX, 1, (repeats, 1, entries)
            self._block, reference = unmasked_block(1), reference._replace(at=reference.at_entries)
        if not isinstance(reference, Reference):
            whole = bench.float64(reference).reshape(self._shape)
            reference = whole_reference(whole, bench.host.upload)
        self._reference, self.tolerance = reference, op.tolerance(operand.dtype)
        if "float" in operand.dtype:  # A wide output of narrow inputs may be computed narrowly.
            self.tolerance = max(self.tolerance, op.tolerance(problem.dtype))
        size = math.prod(self._shape if self._layout is Layout.MATRIX else layout.shape(problem))
        fits = keep and 8 * size <= _KEPT_SHARE * bench.free_bytes()
        self._kept = list(self._made()) if fits else None

    def relative_error(self, output: Array, tolerance: float | None = None) -> float:
        """The relative norm error. Raises `wrong_result` if it, or any block's, is too large."""
        tolerance = tolerance or self.tolerance
        total_error = total_norm = 0.0
        for piece in self._pieces():
            errors = piece.errors(self._part(output, piece))
            good = piece.allows(errors, tolerance)
            if not good.all():
                matrix, block = divmod(int((good * 1).argmin()), good.shape[1])
                worst, norm = float(errors[matrix, block]), float(piece.norms[matrix, block])
                fault = (
                    "holds NaN or infinity, or was not written"
                    if not math.isfinite(worst)
                    else f"has a relative error of {math.sqrt(worst / norm):.2g}, "
                    f"over the limit of {2 * tolerance:.2g}"
                    if norm
                    else "should be zero"
                )
                place = f"({piece.rows[block]}, {piece.columns[block]})"
                message = f"block {place} of matrix {piece.matrices[matrix]} {fault}"
                raise StageError(Status.WRONG_RESULT, self._prefix + message)
            total_error += errors.sum()  # These stay on the device, which saves waiting for it.
            total_norm += piece.norms.sum()
        error = math.sqrt(total_error / total_norm) if total_norm else 0.0
        if error > tolerance:
            message = f"a relative error of {error:.2g}, over the limit of {tolerance}"
            raise StageError(Status.WRONG_RESULT, f"{self._prefix}the output has {message}")
        return error

    def right_blocks(self, output: "Array | Check", tolerance: float) -> NDArray[np.bool_]:
        """For each block, whether it passes. Another check stands for its reference's values."""
        if isinstance(output, Check):
            pairs = zip(self._pieces(), output._pieces(), strict=True)
            parts = ((piece, self._bench.float64(other.expected)) for piece, other in pairs)
        else:
            parts = ((piece, self._part(output, piece)) for piece in self._pieces())
        return _flags(piece.allows(piece.errors(part), tolerance) for piece, part in parts)

    def blocks_within(self, limit: float) -> NDArray[np.bool_]:
        """For each block, whether all of the reference's values there are smaller than this."""
        return _flags((abs(piece.expected) < limit).all(3).all(2) for piece in self._pieces())

    def _part(self, output: Array, piece: _Piece) -> Array:
        is_packed = self._layout is not Layout.MATRIX
        whole = output if is_packed else output.reshape(self._shape)
        actual = self._bench.float64(whole[piece.place])
        return actual if is_packed else _blocks(self._bench, actual, *piece.cut)

    def _pieces(self) -> Iterable[_Piece]:
        return self._made() if self._kept is None else self._kept

    def _made(self) -> Iterator[_Piece]:
        """Strips of rows, with only the columns that they use, so that memory stays bounded."""
        bench, problem, packed = self._bench, self._problem, self._layout is not Layout.MATRIX
        (matrices, m, n), (bm, bn), layouts = self._shape, self._block, self._layouts
        if packed:
            grid = self._layout.stored(problem)
        else:
            grid = np.broadcast_to(True, (layouts, -(-m // bm), -(-n // bn)))
        floor = (_SMALLEST_NORM * self._reference.scale * self._gain) ** 2
        # A GPU's time goes to launches, so strips are taller where no mask narrows them.
        is_narrowed = problem.masks and not self._reference.narrows_itself
        height = _STRIP_ROWS if is_narrowed else min(_MOST_STRIP_ROWS, _PIECE_ELEMENTS // n)
        step, slot = max(1, max(_STRIP_ROWS, height) // bm), 0
        _, down, across = grid.shape
        width = across if packed else max(1, _MOST_STRIP_ELEMENTS // (min(step, down) * bm * bn))
        corners = itertools.product(range(layouts), range(0, down, step), range(0, across, width))
        for head, top, left in corners:
            strip = grid[head, top : top + step, left : left + width]
            used = np.flatnonzero(strip.any(axis=0))
            if not used.size:
                continue
            i, j = np.nonzero(strip[:, used])
            used += left
            rows = np.arange(top * bm, min(m, (top + len(strip)) * bm))
            columns = (used[:, None] * bn + np.arange(bn)).ravel()
            columns = columns[columns < n]
            if packed:  # Only the kept elements count. The others must be zero.
                mask = problem.masks["output"]
                blocks = head % mask.heads, top + i, used[j]
                elements = mask.at(np.ravel_multi_index(blocks, grid.shape))
                kept, counts = bench.host.upload(elements), np.count_nonzero(elements, axis=(1, 2))
            else:
                counts = np.minimum(bm, m - (top + i) * bm) * np.minimum(bn, n - used[j] * bn)
            areas = bench.host.upload(counts)
            cut = (len(strip), bm, len(used), bn), bench.host.upload(i), bench.host.upload(j)
            batch = max(1, _PIECE_ELEMENTS // math.prod(cut[0]))
            own = problem.matrices_of(head) if layouts > 1 else range(matrices)
            for first in range(0, len(own), batch):
                members = own[first : first + batch]
                some = slice(members.start, members.stop, members.step)
                expected = _blocks(bench, self._reference.at(some, rows, columns), *cut)
                place: tuple[slice, ...]
                if packed:
                    expected *= kept
                    place = slice(first, first + batch), slice(slot, slot + len(i))
                else:
                    place = some, slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
                squares, has_infinities = expected**2, self._reference.has_infinities
                if has_infinities:
                    squares[squares == math.inf] = 0
                if (terms := self._reference.terms) is not None:
                    own_terms = terms[some, rows[0] : rows[-1] + 1] * bench.host.upload(np.ones(n))
                    squares += _blocks(bench, own_terms[:, :, columns[0] : columns[-1] + 1], *cut)
                norms = squares.sum((2, 3)).clip(min=floor * areas)
                yield _Piece(members, top + i, used[j], expected, norms, place, cut, has_infinities)
            slot += len(i)


def _flags(parts: Iterable[Array]) -> NDArray[np.bool_]:
    """Arrays of any device as one flat array of NumPy."""
    return np.array([flag for part in parts for flag in part.reshape(-1).tolist()], dtype=bool)


def _blocks(bench: Bench, dense: Array, padded: tuple[int, ...], i: Array, j: Array) -> Array:
    """Blocks (i, j) of a stack of matrices, with zeros where they stick out."""
    count, height, width = dense.shape
    shape = (count, padded[0] * padded[1], padded[2] * padded[3])
    if shape != (count, height, width):
        whole = bench.float64(bench.full(math.prod(shape), 0, "float32")).reshape(shape)
        whole[:, :height, :width] = dense
        dense = whole
    return dense.reshape(count, *padded).swapaxes(2, 3)[:, i, j]
