"""The configurations of a search space that have not been tried yet."""

import numpy as np

from orchestrator.kernels.common.space import Params, Space

Place = tuple[int, ...]  # Of a configuration: the index of its value on each axis.


class Pool:
    def __init__(self, space: Space, seed: int | None) -> None:
        """It hands them out in the space's order, or shuffled by a seed."""
        self.axes = {name: list(values) for name, values in space.axes.items()}
        configs = list(space)
        if seed is not None:
            # NumPy promises that a bit generator's stream never changes.
            order = np.argsort(np.random.PCG64(seed).random_raw(len(configs)))
            configs = [configs[index] for index in order]
        self._left = {self.place(params): params for params in configs}

    def __len__(self) -> int:
        return len(self._left)

    def place(self, params: Params) -> Place:
        """With -1 for a value that is missing, or not on its axis."""
        return tuple(
            values.index(params[name]) if params.get(name) in values else -1
            for name, values in self.axes.items()
        )

    def discard(self, params: Params) -> None:
        self._left.pop(self.place(params), None)

    def take(self) -> Params:
        return self._left.pop(next(iter(self._left)))

    def take_at(self, place: Place) -> Params:
        """The one that is the fewest steps away. Any value will do for an axis at -1."""
        if place not in self._left:
            places = np.array(list(self._left))
            distances = abs(places - place) @ (np.array(place) >= 0)
            place = tuple(places[distances.argmin()].tolist())
        return self._left.pop(place)
