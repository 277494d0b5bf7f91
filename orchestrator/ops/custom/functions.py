"""How a user's reference or baseline takes its arguments, and what it may return."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from orchestrator.ops.base import Shape
from orchestrator.ops.user import KernelFile
from orchestrator.util.arrays import as_numpy, is_tensor


def taken_by(
    file: KernelFile, function: str, known: list[str], inputs: list[str]
) -> tuple[list[str], list[str]]:
    """What goes by place, and what by name. A function with other names gets the `inputs`."""
    if not callable(call := file.get(function)):
        raise file.error(f"{function} should be a function, and is a {type(call).__name__}")
    try:
        parameters = list(inspect.signature(call).parameters.values())
    except ValueError:  # It is built in.
        return inputs, []
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    needed = [p.name for p in named if p.default is p.empty]
    if any(p.kind is p.VAR_POSITIONAL for p in parameters) and not needed:
        return inputs, []
    if unknown := [name for name in needed if name not in known]:
        if len(unknown) == len(needed) == len(inputs):
            return inputs, []
        raise file.error(f"{function} takes {unknown[0]}, and there is only {', '.join(known)}")
    by_place = [p.name for p in named if p.kind is p.POSITIONAL_ONLY and p.name in known]
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    by_name = known if takes_all else [p.name for p in named if p.name in known]
    return by_place, [name for name in by_name if name not in by_place]


def by_output(value: Any, outputs: tuple[str, ...]) -> dict[str, Any]:
    """What a function has returned for these outputs. It is empty if that is something else."""
    if isinstance(value, Mapping):
        return dict(value)
    values = value if isinstance(value, tuple | list) else [value]
    are_arrays = all(is_tensor(v) or isinstance(v, np.ndarray | np.generic | float) for v in values)
    if not are_arrays or len(values) != len(outputs):
        return {}
    return dict(zip(outputs, values, strict=True))


def expected_of(file: KernelFile, value: Any, shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
    """From what the reference has returned. Axes of 1 don't count, and a flat array fits any."""
    given, expected = by_output(value, tuple(shapes)), {}
    if given.keys() != shapes.keys():
        gave = ", ".join(map(str, given)) or f"a {type(value).__name__} that doesn't fit"
        wanted = f"{', '.join(shapes)}, as a dict or in that order"
        raise file.error(f"reference should give {wanted}, and gave {gave}")
    for name, shape in shapes.items():
        array = as_numpy(given[name])
        sides = [[side for side in some if side != 1] for some in (array.shape, shape)]
        is_flat = math.prod(shape) == array.size and min(map(len, sides)) <= 1
        if array.dtype.kind in "OUSc" or not (sides[0] == sides[1] or is_flat):
            gave = f"{array.dtype}{list(array.shape)}"
            raise file.error(f"reference should give {name} as {list(shape)}, and gave {gave}")
        expected[name] = array.reshape(shape)
    return expected
