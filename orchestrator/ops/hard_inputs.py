"""Inputs that a sound kernel passes and careless numerics don't. They are never timed."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

Arrays = dict[str, Any]  # NumPy arrays or torch tensors, by the inputs' names.

LOWEST = {
    "float32": -(2 - 2**-23) * 2.0**127,
    "float16": -(2 - 2**-10) * 2.0**15,
    "bfloat16": -(2 - 2**-7) * 2.0**127,
}
# Each is past the range of exp in float32, and its type still tells steps of 1 apart there.
LARGE_MEAN = {"float32": 4096, "float16": 1024, "bfloat16": 128}


@dataclass(frozen=True)
class HardInputs:
    """A way to turn an op's ordinary inputs into hard ones."""

    name: str  # It completes a message: "with NAME, ...".
    make: Callable[[Arrays], None]  # Changes them in place. It leaves static operands alone.
    gain: float = 1  # So many times larger is a typical output then.
    # False where the op may be unable to compute them in this precision. A kernel is then judged
    # only where the reference is right in that precision too.
    always_computable: bool = True


def large_values(name: str, dtype: str, terms: int) -> HardInputs:
    """For a sum of products. Scaling a factor by a power of two changes no rounding."""
    gain = 2.0 ** max(0, 10 - math.ceil(math.log2(terms) / 2)) if dtype == "float16" else 2.0**20

    def make(arrays: Arrays) -> None:
        arrays[name] *= gain

    return HardInputs("large values", make, gain)


def scaled_and_shifted(names: Collection[str], dtype: str) -> list[HardInputs]:
    """For an op of which nothing is known."""

    def changed(words: str, scale: int, shift: int) -> HardInputs:
        def make(arrays: Arrays) -> None:
            for name in names:
                arrays[name] *= scale
                arrays[name] += shift

        return HardInputs(words, make, always_computable=False)

    # In 16 bits a larger mean would leave few distinct values, and ties may be broken either way.
    spread, mean = (1, LARGE_MEAN[dtype]) if dtype == "float32" else (8, 128)
    both = changed("inputs scaled by 64", 64, 0), changed(f"inputs of mean {mean}", spread, mean)
    return list(both) if names else []
