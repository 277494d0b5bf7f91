"""Merges boxes by their measured costs.

Which unions are on offer follows from the boxes alone, so noise cannot reorder them. Costs then
only say yes or no to each, and yes takes a gain beyond the noise.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orchestrator.planning.boxes import BoxArray, volumes

# Each level of the tree has this many times fewer boxes, which bounds the shapes to be measured.
_FAN_IN = 3

Cost = tuple[float, float]  # The ends of its confidence interval.


@dataclass(frozen=True, eq=False)
class Node:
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
