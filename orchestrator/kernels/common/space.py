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
