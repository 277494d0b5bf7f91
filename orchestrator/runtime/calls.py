"""What the harness times: a call without arguments."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.ops.base import Array
from orchestrator.util.errors import StageError, Status

Call = Callable[[], object]


def in_order(calls: Sequence[Call]) -> Call:
    def call() -> None:
        for one in calls:
            one()

    return calls[0] if len(calls) == 1 else call


@dataclass(frozen=True)
class Returning:
    """A call that allocates its own outputs. Copying them to the harness's is not its work.

    It returns an array, a list of that array's matrices, or a tuple or dict of several outputs.
    """

    call: Callable[[], Any]
    arrange: Callable[[Any], Any] = lambda value: value  # Untimed, on what the call returns.

    def __call__(self) -> object:
        return self.call()

    def copied_into(self, outputs: dict[str, Array]) -> Call:
        def call() -> None:
            value = self.arrange(self.call())
            if isinstance(value, dict):
                value = tuple(map(value.get, outputs))
            values = value if isinstance(value, tuple) else (value,)
            for name, given in itertools.zip_longest(outputs, values[: len(outputs)]):
                for at, part in enumerate(given) if isinstance(given, list) else [(..., given)]:
                    _copy(part, outputs[name][at], name)

        return call


def _copy(given: Any, target: Array, name: str) -> None:
    shape = getattr(given, "shape", None)
    if shape is None or math.prod(shape) != math.prod(target.shape):
        what = type(given).__name__ if shape is None else tuple(shape)
        message = f"it returned {what} for {name}, which has {math.prod(target.shape)} elements"
        raise StageError(Status.WRONG_RESULT, message)
    target[...] = (given.detach() if hasattr(given, "detach") else given).reshape(target.shape)


@dataclass(frozen=True)
class Restoring:
    """A call that updates an output. The timer restores that before each call, untimed."""

    call: Call
    restore: Call

    def __call__(self) -> object:
        return self.call()


@dataclass(frozen=True)
class OwnWorkspace:
    """A call whose back end has allocated its workspace, because only the kernel knows the size."""

    call: Call
    verify_guards: Callable[[], None]  # Raises if the kernel has written outside of it.

    def __call__(self) -> object:
        return self.call()
