"""Splits the work into dense boxes that don't overlap, and merges them by their measured costs.

Boxes are an array (boxes, 2, 4): where each starts and ends, in layouts and in blocks of M, N
and K. Which unions are on offer follows from the boxes alone, so noise cannot reorder them. Costs
then only say yes or no to each, and yes takes a gain beyond the noise.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.mask import MOST_BLOCKS, Grid
from orchestrator.planning.tiles import Work

BoxArray = NDArray[np.int64]
Granularity = tuple[int, int, int]  # Blocks along M, N and K that count as one.


def volumes(boxes: BoxArray) -> NDArray[np.int64]:
    return (boxes[..., 1, :] - boxes[..., 0, :]).prod(axis=-1)  # type: ignore[no-any-return]


def granularities(work: Work) -> Iterator[Granularity]:
    """Doubling from the mask's own block, up to one that spans everything."""
    for power in range((max(work.shape[1:]) - 1).bit_length() + 1):
        yield 2**power, 2**power, 2**power


def split(work: Work, granularity: Granularity, most: int) -> BoxArray | None:
    """None if that takes more than `most` boxes. Heads share boxes where they must."""
    layouts = work.shape[0]
    for heads in dict.fromkeys((1, layouts)):
        factors = (heads, *granularity)
        cells = math.prod(-(-size // f) for size, f in zip(work.shape, factors, strict=True))
        if cells <= MOST_BLOCKS and (boxes := _split(work.coarser(*factors), most)) is not None:
            return np.minimum(boxes * factors, work.shape)  # type: ignore[no-any-return]
    return None


def _split(work: Work, most: int) -> BoxArray | None:
    cells = np.broadcast_to(work.output[..., None], work.shape)
    if work.weight is not None:
        cells = cells & work.weight[:, :, None, :]
    if work.input is not None:
        cells = cells & work.input[:, None, :, :]
    corners = cells.copy()
    for axis in range(4):
        corners &= _run_starts(cells, axis)
    if np.count_nonzero(corners) > most:  # No box has two of these.
        return None
    axes = [axis for axis in (3, 2, 1) if work.shape[axis] > 1] or [3]
    runs = {axis: _runs(cells, axis) for axis in axes}
    options = []
    for first, *others in itertools.permutations(axes):
        boxes = runs[first]
        for axis in (*others, 0):
            boxes = _joined(boxes, axis)
        options.append(boxes)
    boxes = min(options, key=len)
    return boxes[np.lexsort(boxes[:, 0, ::-1].T)] if len(boxes) <= most else None


def _run_starts(cells: Grid, axis: int) -> Grid:
    starts = cells.copy()
    np.moveaxis(starts, axis, 0)[1:] &= ~np.moveaxis(cells, axis, 0)[:-1]
    return starts


def _runs(cells: Grid, axis: int) -> BoxArray:
    """The longest boxes that are one cell thick along the other axes."""
    lines = np.moveaxis(cells, axis, 3)
    edges = (_run_starts(lines, 3), _run_starts(lines[..., ::-1], 3)[..., ::-1])
    firsts, lasts = (np.unravel_index(np.flatnonzero(edge), lines.shape) for edge in edges)
    back = np.insert(np.arange(3), axis, 3)
    return np.stack([np.stack(firsts, axis=1), np.stack(lasts, axis=1) + 1], axis=1)[:, :, back]


def _joined(boxes: BoxArray, axis: int) -> BoxArray:
    """Join the boxes that follow each other along an axis, and agree on the others."""
    if not len(boxes):
        return boxes
    sections = np.delete(boxes, axis, axis=2).reshape(len(boxes), -1)
    order = np.lexsort((boxes[:, 0, axis], *sections.T))
    boxes, sections = boxes[order], sections[order]
    goes_on = (sections[1:] == sections[:-1]).all(axis=1)
    goes_on &= boxes[1:, 0, axis] == boxes[:-1, 1, axis]
    firsts, lasts = np.flatnonzero(~np.r_[False, goes_on]), np.flatnonzero(~np.r_[goes_on, False])
    return np.stack([boxes[firsts, 0], boxes[lasts, 1]], axis=1)


# Each level of the tree has this many times fewer boxes, which bounds the shapes to be measured.
_FAN_IN = 3

Cost = tuple[float, float]  # The ends of its confidence interval.


@dataclass(frozen=True, eq=False)
class Node:
    """A box that is on offer as the union of its parts."""

    box: BoxArray  # (2, 4)
    parts: tuple["Node", ...] = ()

    def descendants(self) -> Iterator["Node"]:
        yield self
        for part in self.parts:
            yield from part.descendants()


class _Cover(NamedTuple):
    """The best boxes for a node, their cost, and the least that one box around them could cost."""

    boxes: list[BoxArray]
    cost: float
    floor: float


def tree(boxes: BoxArray) -> Node:
    """Unite the two boxes that waste the least, again and again, until one is left.

    A union takes in every box that it touches, so no block is ever computed twice.
    """
    boxes = boxes.copy()
    members = [[Node(box)] for box in boxes.copy()]  # The last level's nodes inside each box.
    alive = np.ones(len(boxes), dtype=bool)
    waste = np.stack([_pair_waste(boxes, alive, one) for one in range(len(boxes))])
    next_level = len(boxes) // _FAN_IN
    while alive.sum() > 1:
        one, other = np.unravel_index(waste.argmin(), waste.shape)
        union, inside = _closure(boxes, alive, [int(one), int(other)])
        true_waste = _waste(union, volumes(boxes[inside]).sum())
        if true_waste > waste[one, other]:
            waste[one, other] = waste[other, one] = true_waste
            continue
        members[one] = [node for index in inside for node in members[index]]
        alive[inside], waste[inside], waste[:, inside] = False, np.inf, np.inf
        boxes[one], alive[one] = union, True
        waste[one] = waste[:, one] = _pair_waste(boxes, alive, int(one))
        if alive.sum() <= max(1, next_level):
            for index in np.flatnonzero(alive):
                if len(members[index]) > 1:
                    members[index] = [Node(boxes[index].copy(), tuple(members[index]))]
            next_level = alive.sum() // _FAN_IN
    return members[alive.argmax()][0]


class Merger:
    """Climbs the tree one level at a time: ask what is `wanted`, and `tell` its costs.

    A union stands if its highest cost, plus the margin, is under the lowest cost of its parts.
    """

    def __init__(self, root: Node, margin: float) -> None:
        self._root, self._margin = root, margin
        self._open = list(root.descendants())
        self._asked: list[Node] = []
        self._covers: dict[Node, _Cover] = {}

    def wanted(self) -> list[BoxArray]:
        """Nothing once all is decided."""
        self._asked = []
        while self._open and not self._asked:
            ready = [n for n in self._open if all(part in self._covers for part in n.parts)]
            for node in ready:
                apart = self._covers[node] = self._apart(node)
                # A union costs no less than any box in it, which spares measuring huge ones.
                if not node.parts or apart.floor * (1 + self._margin) < apart.cost:
                    self._asked.append(node)
            self._open = [node for node in self._open if node not in self._covers]
        return [node.box for node in self._asked]

    def tell(self, costs: Sequence[Cost | None]) -> None:
        """None where a box could not be measured."""
        for node, cost in zip(self._asked, costs, strict=True):
            apart = self._covers[node]
            if cost and (not node.parts or cost[1] * (1 + self._margin) < apart.cost):
                self._covers[node] = _Cover([node.box], cost[0], cost[0])
            elif cost:
                self._covers[node] = apart._replace(floor=max(apart.floor, cost[0]))

    def boxes(self) -> BoxArray:
        return np.stack(self._covers[self._root].boxes)

    def _apart(self, node: Node) -> _Cover:
        parts = [self._covers[part] for part in node.parts] or [_Cover([node.box], 0.0, 0.0)]
        boxes = [box for part in parts for box in part.boxes]
        return _Cover(boxes, sum(p.cost for p in parts), max(p.floor for p in parts))


def _waste(unions: BoxArray, useful: BoxArray) -> BoxArray:
    """The blocks that unions add. A fraction puts the more compact of two equals first."""
    sides = (unions[..., 1, :] - unions[..., 0, :]).sum(axis=-1)
    return volumes(unions) - useful + sides / (sides + 1)  # type: ignore[no-any-return]


def _pair_waste(boxes: BoxArray, alive: BoxArray, one: int) -> BoxArray:
    ends = np.minimum(boxes[:, 0], boxes[one, 0]), np.maximum(boxes[:, 1], boxes[one, 1])
    waste = _waste(np.stack(ends, axis=1), volumes(boxes) + volumes(boxes[one]))
    return np.where(alive & (np.arange(len(boxes)) != one), waste, np.inf)


def _closure(boxes: BoxArray, alive: BoxArray, inside: list[int]) -> tuple[BoxArray, list[int]]:
    """The smallest box around some boxes that cuts through no other, and all that it holds."""
    while True:
        union = np.stack([boxes[inside, 0].min(axis=0), boxes[inside, 1].max(axis=0)])
        overlaps = ((boxes[:, 0] < union[1]) & (boxes[:, 1] > union[0])).all(axis=1)
        touched = np.flatnonzero(alive & overlaps).tolist()
        if len(touched) == len(inside):
            return union, touched
        inside = touched
