"""Ways to make a mask, none of which holds all of its elements at once."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.mask import Grid, Mask, Pair, check_partial, check_patterns, grid_shape
from orchestrator.masks.normal import distinct, normal

Integers = NDArray[np.integer[Any]]

_STRIP_ELEMENTS = 2**22


class Strip(NamedTuple):
    """Some block rows of one layout."""

    blocks: Grid
    places: Integers  # Of its partly filled blocks, which have the elements `patterns[kinds]`.
    kinds: Integers
    patterns: Grid

    @staticmethod
    def of(cells: Any, to_numpy: Callable[[Any], Grid] = np.asarray) -> "Strip":
        """`cells` is (block rows, a block's rows, block columns, a block's columns), on any device.

        Where a block sticks out, it repeats its last row and column.
        """
        blocks = cells.any(1).any(2)
        is_partial = blocks & ~cells.all(1).all(2)
        elements = to_numpy(cells.swapaxes(1, 2)[is_partial])
        firsts, kinds = distinct(elements)
        return Strip(
            to_numpy(blocks), np.flatnonzero(to_numpy(is_partial)), kinds, elements[firsts]
        )


def from_strips(
    shape: Pair,
    block: Pair,
    layouts: int,
    elements: Callable[[int, slice], Grid],
    batch: int = 1,
    threads: int = 1,
    at_once: int = 0,
) -> Mask:
    """`elements` gives those of one layout's rows, about so many `at_once`."""
    bm, bn = block

    def strip(layout: int, rows: slice) -> Strip:
        kept = elements(layout, rows)
        if len(kept) % bm or shape[1] % bn:
            kept = np.pad(kept, ((0, -len(kept) % bm), (0, -shape[1] % bn)), mode="edge")
        return Strip.of(kept.reshape(len(kept) // bm, bm, -1, bn))

    return assembled(shape, block, layouts, strip, batch, threads, at_once or _STRIP_ELEMENTS)


def from_stack(stack: Any, block: Pair, keeps: Callable[[Any], Grid]) -> Mask:
    """An array or a tensor of (batch, heads, rows, columns). `keeps` reads some of its rows."""
    batch, heads, m, n = stack.shape

    def elements(layout: int, rows: slice) -> Grid:
        return keeps(stack[layout // heads, layout % heads, rows])

    return from_strips((m, n), block, batch * heads, elements, batch)


def assembled(
    shape: Pair,
    block: Pair,
    layouts: int,
    strip: Callable[[int, slice], Strip],
    batch: int,
    threads: int,
    at_once: int,
) -> Mask:
    """With one thread, the strips are asked for in order, and by the caller's."""
    blocks = np.zeros(grid_shape(shape, block, layouts), dtype=bool)
    _, rows, columns = blocks.shape
    step = max(1, at_once // (block[0] * block[1] * columns))
    tasks = list(itertools.product(range(layouts), range(0, rows, step)))

    def make(task: Pair) -> Strip:
        layout, top = task
        return strip(layout, slice(top * block[0], min(shape[0], (top + step) * block[0])))

    numbers: dict[bytes, int] = {}  # Of the patterns so far.
    places, kinds, count = [], [], 0
    pool = ThreadPoolExecutor(threads)
    try:
        strips = pool.map(make, tasks) if threads > 1 else map(make, tasks)
        for (layout, top), found in zip(tasks, strips, strict=True):
            blocks[layout, top : top + step] = found.blocks
            own = [numbers.setdefault(one.tobytes(), len(numbers)) for one in found.patterns]
            check_patterns(len(numbers), block)
            check_partial(count := count + len(found.places))
            places.append((layout * rows + top) * columns + found.places)
            kinds.append(np.array(own, dtype=np.int32)[found.kinds])
    finally:
        pool.shutdown(cancel_futures=True)
    patterns = np.frombuffer(b"".join(numbers), dtype=bool).reshape(-1, *block)
    return normal(
        shape, block, blocks, np.concatenate(places), patterns, np.concatenate(kinds), batch
    )


def from_entries(shape: Pair, block: Pair, rows: Integers, columns: Integers) -> Mask:
    """The given elements, which may repeat."""
    blocks = np.zeros(grid_shape(shape, block), dtype=bool)
    (i, y), (j, x) = np.divmod(rows.astype(np.int64), block[0]), np.divmod(columns, block[1])
    places, which = np.unique(i * blocks.shape[2] + j.astype(np.int64), return_inverse=True)
    check_patterns(len(places), block)
    kept = np.zeros((len(places), *block), dtype=bool)
    kept[which, y, x] = True
    return normal(shape, block, blocks, places, kept)


def from_intervals(shape: Pair, block: Pair, bounds: Callable[[Integers], Sequence[Any]]) -> Mask:
    """Each row keeps one run of columns. `bounds` gives its start and its end, from the rows."""
    _, rows, _ = grid_shape(shape, block)
    lines = np.arange(rows * block[0]).clip(max=shape[0] - 1).reshape(rows, block[0])
    start, end = (np.broadcast_to(bound, lines.shape) for bound in bounds(lines))
    left = np.arange(0, shape[1], block[1])
    right = np.minimum(left + block[1], shape[1])
    touched = (start.min(1)[:, None] < right) & (end.max(1)[:, None] > left)
    whole = (start.max(1)[:, None] <= left) & (end.min(1)[:, None] >= right)
    i, j = np.nonzero(touched & ~whole)
    check_patterns(len(i), block)
    columns = (left[j, None] + np.arange(block[1]))[:, None, :]
    kept = (start[i, :, None] <= columns) & (columns < end[i, :, None])
    return normal(shape, block, touched[None], i * len(left) + j, kept)


def from_layout(shape: Pair, block: Pair, layout: Grid, unit: Pair, batch: int = 1) -> Mask:
    """A (layouts, rows, columns) grid of blocks of another size, `unit`."""
    if unit[0] % block[0] or unit[1] % block[1]:
        columns = np.arange(shape[1]) // unit[1]

        def elements(at: int, rows: slice) -> Grid:
            lines: Grid = layout[at, np.arange(rows.start, rows.stop) // unit[0]][:, columns]
            return lines

        return from_strips(shape, block, len(layout), elements, batch)
    _, rows, across = grid_shape(shape, block, len(layout))
    i, j = np.arange(rows) * block[0] // unit[0], np.arange(across) * block[1] // unit[1]
    return normal(shape, block, layout.take(i, axis=1).take(j, axis=2), batch=batch)
