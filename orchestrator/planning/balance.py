"""Orders tiles so that all of a device's units finish together.

Neighbours share operands, so the order changes no more than it must.
"""

import heapq

import numpy as np

from orchestrator.planning.similarity import Order

_EVEN_ENOUGH = 1.02


def for_queue(costs: np.ndarray) -> Order:
    """For units that each take the next tile when they are free: heavy first, and light last."""
    if not costs.any():
        return np.arange(len(costs))
    weight_class = np.trunc(np.log2(np.maximum(costs / costs.mean(), 0.5)))
    return np.argsort(-weight_class, kind="stable")


def for_shares(costs: np.ndarray, units: int) -> Order:
    """For units that each get an equally long run of the tiles beforehand, as TVM's threads do."""
    order = np.arange(len(costs))
    length = -(-len(costs) // units)
    longest = np.bincount(order // length, costs).max() if length else 0
    if longest <= _EVEN_ENOUGH * costs.sum() / units:
        return order
    # Deal them out from the heaviest down, back and forth. The last run may be shorter.
    places = np.arange(length * units).reshape(units, length).T
    places[1::2] = places[1::2, ::-1]
    owners = np.empty(len(costs), dtype=np.intp)
    owners[np.argsort(-costs, kind="stable")] = places[places < len(costs)] // length
    return np.argsort(owners, kind="stable")


def for_lists(costs: np.ndarray, units: int) -> Order:
    """For units that each work through a list of their own: a column of the result, up to a -1.

    The lists are what a queue would give out if the costs were exact. None is empty.
    """
    order = for_queue(costs)
    units = min(units, len(costs))
    loads = [(0.0, 0, unit) for unit in range(units)]
    places = []
    for cost in costs[order].tolist():
        load, length, unit = loads[0]
        places.append((length, unit))
        heapq.heapreplace(loads, (load + cost, length + 1, unit))
    lists = np.full((max(length for _, length, _ in loads), units), -1)
    lists[tuple(np.transpose(places))] = order
    return lists
