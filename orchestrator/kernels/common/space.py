"""A kernel's parameters: the space that a search takes them from, and what a heuristic chooses."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from orchestrator.planning.tiles import Tiling

C = TypeVar("C")
Value = bool | int | float | str
Params = dict[str, Value]
Choice = dict[str, int]  # The parameters of a built-in kernel.
MOST_CONFIGS = 10**6  # Of a user's space.


@dataclass(frozen=True)
class Space:
    """Each parameter's values in order, and which of their combinations make sense."""

    axes: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    allows: Callable[[Any], bool] = lambda params: True
    listed: Sequence[Params] | None = None  # The only combinations, if not all are meant.

    @staticmethod
    def of_list(configs: Sequence[Params]) -> "Space":
        """Numbers are sorted along their axes, since a search takes neighbours to be alike."""
        axes = {}
        for name in dict.fromkeys(name for config in configs for name in config):
            values = list(dict.fromkeys(config[name] for config in configs if name in config))
            axes[name] = values if any(isinstance(v, str) for v in values) else sorted(values)
        return Space(axes, listed=list({frozenset(c.items()): c for c in configs}.values()))

    def __iter__(self) -> Iterator[Params]:
        if self.listed is not None:
            return filter(self.allows, self.listed)
        combinations = itertools.product(*self.axes.values()) if self.axes else ()
        configs = (dict(zip(self.axes, values, strict=True)) for values in combinations)
        return filter(self.allows, configs)

    def __contains__(self, params: Params) -> bool:
        if self.listed is not None:
            return params in self.listed and self.allows(params)
        is_known = all(value in self.axes.get(name, ()) for name, value in params.items())
        return is_known and params.keys() == self.axes.keys() and self.allows(params)

    def spread(self) -> list[Params]:
        """A dozen from all over it but its first, where nothing says which are good."""
        configs = list(self)[1:]
        count = min(12, len(configs))
        return [configs[(2 * index + 1) * len(configs) // (2 * count)] for index in range(count)]


# The tiling whose tiles have about so many rows and columns of elements.
Cut = Callable[[int, int], Tiling]


@dataclass(frozen=True)
class Schedule:
    """What a device's heuristic decides about a product."""

    kernel: Callable[..., None]
    constants: Mapping[str, object]  # Those that are its own.
    tiling: Tiling  # In the order in which the tiles run.
    choice: Choice


def filled(config: type[C], choice: Choice, **others: object) -> C:
    """A kernel's dataclass of constants, with those of the parameters that are fields of it."""
    fields = inspect.signature(config).parameters
    return config(**{name: choice[name] for name in fields if name in choice}, **others)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    """The next one, if it is none itself."""
    return 1 << (size - 1).bit_length()
