"""Spells a pattern's rule out as text, by running it on symbols in place of arrays."""

import re
from collections.abc import Callable
from typing import Any


def _operator(sign: str, swapped: bool = False) -> Callable[["_Term", object], Any]:
    def apply(term: "_Term", other: object) -> "_Term":
        if not isinstance(other, _Term | int):
            raise TypeError
        return _Term(f"({other} {sign} {term})" if swapped else f"({term} {sign} {other})")

    return apply


class _Term:
    __array_ufunc__ = None  # NumPy then refuses it.
    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __and__, __or__ = _operator("&"), _operator("|")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _operator("=="), _operator("!=")

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __abs__(self) -> "_Term":
        return _Term(f"abs({self})")

    def __invert__(self) -> "_Term":
        return _Term(f"(~{self})")

    def __divmod__(self, other: int) -> tuple["_Term", "_Term"]:
        return self // other, self % other

    def __bool__(self) -> bool:
        raise TypeError  # The rule branches on a value.


def shifted(formula: str | None, first: int) -> str | None:
    """For rows whose positions start at `first`."""
    return re.sub(r"\bi\b", f"(i + {first})", formula) if formula and first else formula


def spelt_out(rule: Callable[[Any, Any], object], i: str, j: str) -> str | None:
    """None if the rule takes more than arithmetic."""
    try:
        term = rule(_Term(i), _Term(j))
    except Exception:  # The rule may be a user's, and was written for arrays.
        return None
    return str(term) if isinstance(term, _Term) else None
