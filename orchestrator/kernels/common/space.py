"""A kernel's parameters, and the space that a search takes them from."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Value = bool | int | float | str


Params = dict[str, Value]


@dataclass(frozen=True)
class Space:
    """Each parameter's values in order, and which of their combinations make sense."""

    axes: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    allows: Callable[[Any], bool] = lambda params: True

    def __iter__(self) -> Iterator[Params]:
        combinations = itertools.product(*self.axes.values()) if self.axes else ()
        configs = (dict(zip(self.axes, values, strict=True)) for values in combinations)
        return filter(self.allows, configs)

    def spread(self) -> list[Params]:
        """A dozen from all over it but its first, where nothing says which are good."""
        configs = list(self)[1:]
        count = min(12, len(configs))
        return [configs[(2 * index + 1) * len(configs) // (2 * count)] for index in range(count)]
