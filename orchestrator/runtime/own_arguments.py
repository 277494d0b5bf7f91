"""Lets a user's kernel be called as the user wrote it: with its outputs and its scalars."""

import math
from collections.abc import Sequence
from typing import Any

from orchestrator.ops.custom.arguments import plain
from orchestrator.runtime.package import Signature


def by_name(signature: Signature, values: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    """A call's values, whether it has all of the kernel's arguments or only the inputs."""
    inputs, names = ([one.name for one in some] for some in (signature.inputs, signature.arguments))
    if not named and len(values) == len(inputs):
        return dict(zip(inputs, values, strict=True))
    given = dict(zip(names, values, strict=False)) | named
    if len(values) + len(named) != len(names) or given.keys() != set(names):
        forms = f"all of its arguments ({', '.join(names)}), or its inputs ({', '.join(inputs)})"
        got = ", ".join([f"{len(values)} by place", *named])
        raise TypeError(f"it takes {forms}, and got {got}")
    return given


def operands_among(
    signature: Signature, values: Sequence[Any], named: dict[str, Any], out: Any
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The inputs, and the outputs that are no inputs. An argument may itself be named `out`."""
    given = by_name(signature, values, named if out is None else named | {"out": out})
    for argument in signature.arguments:
        name, value = argument.name, given[argument.name]
        if argument.operand is None and not _is_shown_as(plain(value), argument.constant):
            raise ValueError(f"the kernel is built for {name}={argument.constant}, not {value!r}")
        if argument.operand and value is not given[argument.operand]:
            raise ValueError(
                f"{name} should be the same array as {argument.operand}, as when tuned"
            )
    fresh = (given[one.name] for one in signature.outputs if one not in signature.inputs)
    return tuple(given[one.name] for one in signature.inputs), tuple(fresh)


def _is_shown_as(value: object, text: str) -> bool:
    """0.1 and NumPy's float32 of it are one value."""
    if repr(value) == text:
        return True
    try:
        limit = 0 if isinstance(value, int) else 1e-7
        return isinstance(value, int | float) and math.isclose(value, float(text), rel_tol=limit)
    except ValueError:
        return False
