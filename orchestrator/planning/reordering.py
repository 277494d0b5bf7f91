"""Finds an order of a grid's rows in which neighbours use few columns between them.

It tries two. In one, rows that are alike are matched in pairs, then the pairs in pairs, and so on:
the pixels of an image grow into squares. In the other, rows are sorted by their distance from an
end: that suits bands, of which matching would leave some rows without a partner.
"""

import numpy as np
from numpy.typing import NDArray

from orchestrator.planning.similarity import Bits, Order, count

Signatures = NDArray[np.uint8]

_LEVELS = 8  # The largest clusters have 256 rows.
_SORTS = 4
_SAMPLED_BITS = 128  # A row has about so many set in its signature.
_LONGEST_SIGNATURE = 4096
_COMMON_OFFSETS = 4
_WORDS_AT_ONCE = 2**16


def reordered(bits: Bits, height: int) -> Order:
    """The better order for groups of `height` rows. It depends on nothing but the grid."""
    if len(bits) < 2:
        return np.arange(len(bits))
    signatures = _signatures(bits)
    pairs = _Pairs(bits, signatures, np.arange(len(bits)))
    orders = _matched(bits, signatures, pairs), _by_distance(bits, pairs)
    return min(orders, key=lambda order: int(count(unions(bits, order, height)).sum()))


def unions(bits: Bits, order: Order, height: int) -> Bits:
    """Of each `height` rows of the order."""
    groups = (order[at : at + height] for at in range(0, len(order), height))
    return np.array([np.bitwise_or.reduce(bits[group]) for group in groups])


class _Pairs:
    """Pairs among some rows that are likely to be close, ascending, with their Hamming distances.

    They are neighbours as given or by their signatures, or lie as far apart as many of those do.
    """

    def __init__(self, bits: Bits, signatures: Signatures, rows: Order) -> None:
        total, length = len(rows), signatures.shape[1]
        orders = [np.arange(total)]
        for turn in range(_SORTS):
            rolled = np.ascontiguousarray(np.roll(signatures[rows], turn * length // _SORTS, 1))
            orders.append(np.argsort(rolled.view(f"V{length}").ravel(), kind="stable"))
        left, right = np.sort(np.hstack([[order[:-1], order[1:]] for order in orders]), axis=0)
        votes = np.bincount(right - left)
        common = np.argsort(-votes, kind="stable")[:_COMMON_OFFSETS]
        shifted = (
            np.arange(total - by) * (total + 1) + by for by in common if votes[by] > total // 16
        )
        places = np.divmod(np.unique(np.concatenate([left * total + right, *shifted])), total)
        self.left, self.right = (rows[side] for side in places)
        turns = _in_turns(len(self.left), bits)
        self.distances = np.concatenate(
            [count(bits[self.left[some]] ^ bits[self.right[some]]) for some in turns]
        )
        closest = np.full(len(bits), self.distances.max())
        for side in (self.left, self.right):
            np.minimum.at(closest, side, self.distances)
        self.usual_distance = float(np.median(closest[rows]))


def _signatures(bits: Bits) -> Signatures:
    """Each row's bits in a random sample of the columns.

    Sorting by them is MinHash: the more two rows share, the likelier they become neighbours.
    """
    random, columns = np.random.default_rng(0), 64 * bits.shape[1]
    usual = max(1.0, float(np.median(count(bits[:: len(bits) // 256 + 1]))))
    length = min(_LONGEST_SIGNATURE, int(_SAMPLED_BITS * columns / usual))
    octets, shifts = np.divmod(random.permutation(columns)[:length], 8)
    given, wanted = bits.view(np.uint8), (1 << shifts).astype(np.uint8)
    parts = (given[some].take(octets, axis=1) & wanted for some in _in_turns(len(bits), bits))
    return np.concatenate([np.packbits(part, axis=1) for part in parts])


def _matched(bits: Bits, signatures: Signatures, first_pairs: _Pairs) -> Order:
    members, odd_ones = np.arange(len(bits))[:, None], list[Order]()
    for level in range(min(_LEVELS, len(bits).bit_length() - 1)):
        left, right, odd = _matching(bits, signatures, None if level else first_pairs)
        odd_ones.insert(0, members[odd].ravel())
        bits, signatures = (_united(grid, left, right) for grid in (bits, signatures))
        members = np.hstack([members[left], members[right]])
    return np.concatenate([members.ravel(), *odd_ones])


def _matching(
    bits: Bits, signatures: Signatures, pairs: _Pairs | None
) -> tuple[Order, Order, Order]:
    """Pairs in the order of their first rows, and the row that is left over, if there is one.

    The closest are matched first. Ties go to the lowest rows, so a regular grid gets regular
    clusters. A row whose close partners are taken looks again, among the rows that are left.
    """
    partners, single = [-1] * len(bits), np.arange(len(bits))
    while len(single) > 1:
        pairs = pairs or _Pairs(bits, signatures, single)
        close = np.count_nonzero(pairs.distances <= 2 * pairs.usual_distance)
        order = np.argsort(pairs.distances, kind="stable")[:close]
        for a, b in zip(pairs.left[order].tolist(), pairs.right[order].tolist(), strict=True):
            if partners[a] < 0 and partners[b] < 0:
                partners[a], partners[b] = b, a
        pairs, single = None, np.flatnonzero(np.array(partners) < 0)
    found = np.array(partners)
    firsts = np.flatnonzero(found > np.arange(len(found)))
    return firsts, found[firsts], single


def _by_distance(bits: Bits, pairs: _Pairs) -> Order:
    """Along paths through rows that share most of their columns, from an end of each component."""
    from scipy.sparse import csgraph, csr_array  # That takes 0.2 s, and most plans need no order.

    sizes = np.concatenate([count(bits[some]) for some in _in_turns(len(bits), bits)])
    close = 3 * pairs.distances <= sizes[pairs.left] + sizes[pairs.right]
    edges = pairs.left[close].astype(np.int32), pairs.right[close].astype(np.int32)
    graph = csr_array((pairs.distances[close] + 0.01, edges), shape=(len(bits),) * 2)
    _, components = csgraph.connected_components(graph, directed=False)
    order = np.argsort(components, kind="stable")
    lasts = np.flatnonzero(np.diff(components[order], append=-1))
    for _ in range(2):  # The farthest from any row is an end.
        distances = csgraph.dijkstra(graph, directed=False, indices=order[lasts], min_only=True)
        order = np.lexsort((distances, components))
    return order


def _united(grid: np.ndarray, left: Order, right: Order) -> np.ndarray:
    united = grid[left]
    for some in _in_turns(len(left), grid):
        united[some] |= grid[right[some]]
    return united


def _in_turns(rows: int, grid: np.ndarray) -> list[slice]:
    """So few rows at a time that they stay in the cache."""
    each = max(1, _WORDS_AT_ONCE // grid.shape[1])
    return [slice(at, at + each) for at in range(0, rows, each)]
