"""What the harness needs from a kind of device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.ops.base import Array, Shape
from orchestrator.runtime.hosts import Host
from orchestrator.runtime.launcher import Call


@dataclass(frozen=True)
class Sample:
    """One time of one call."""

    time_us: float
    disturbance: str = ""  # The evidence that something else has changed this time.
    exposed: bool = False  # The GPU got to the call before the host had queued all of it.


class Bench(ABC):
    """Memory and a timer. Arrays are the device's own, aligned to 64 bytes or more."""

    host: Host
    timer: str  # What the samples come from. It is settled by the warm-up.

    @abstractmethod
    def free_bytes(self) -> int: ...

    def full(self, size: int, value: float, dtype: str) -> Array:
        array = self.host.empty((size,), self.host.dtype(dtype))
        array[...] = value
        return array

    @abstractmethod
    def normal(self, shape: Shape, dtype: str) -> Array:
        """The next standard normal values from the seeded generator."""

    @abstractmethod
    def float64(self, array: Array) -> Array:
        """A copy in float64."""

    @abstractmethod
    def run(self, call: Call) -> None:
        """Call once, and wait for the device."""

    @abstractmethod
    def warm_up(self, calls: Sequence[Call]) -> None: ...

    @abstractmethod
    def rounds(self, calls: Sequence[Call]) -> list[list[Sample]]:
        """One round or more, in each of which the calls take turns and give one sample each."""
