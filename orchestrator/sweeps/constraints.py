"""`sweep.where`: conditions on a point's keys. They can compute and compare, and run nothing."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from orchestrator.util.errors import UsageError

Lookup = Callable[[str], object]  # Raises KeyError.

_CONSTANTS = {"true": True, "false": False, "null": None}
_CONSTANTS |= {"True": True, "False": False, "None": None}
_WORDS = {"and", "or", "not", "in", "if", "else"}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "abs": abs}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: float(base) ** power,  # An integer's could take forever.
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_NODES = (ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple, ast.Call, ast.IfExp, ast.Compare)
_SYNTAX = {*_NODES, ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, ast.BinOp}
_SYNTAX |= {*_ARITHMETIC, *_COMPARISONS}
# A text, a number or a key. Keys such as mask.global aren't Python, so each gets a stand-in.
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|\d[\w.]*|([A-Za-z_]\w*(?:\.\w+)*)""")


class Constraint:
    def __init__(self, text: str) -> None:
        self._text = text
        self._keys: list[str] = []
        try:
            self._tree = ast.parse(_TOKEN.sub(self._stand_in, text).strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError) as error:
            raise self._error("it is no expression, such as block <= seq_len / 4") from error
        for node in ast.walk(self._tree):
            called = getattr(node.func, "id", None) if isinstance(node, ast.Call) else "abs"
            if type(node) not in _SYNTAX or called not in _FUNCTIONS:
                raise self._error("use keys, arithmetic, comparisons, and, or, not, min, max, abs")

    def holds(self, lookup: Lookup) -> bool:
        try:
            value = self._value(self._tree, lookup)
        except KeyError as error:
            raise self._error(f"a point has no key {error.args[0]} (a text needs quotes)") from None
        except (TypeError, ValueError, ArithmeticError) as error:
            raise self._error(str(error)) from error
        if not isinstance(value, bool):
            raise self._error(f"it gives {value!r}, and not true or false")
        return value

    def _stand_in(self, token: re.Match[str]) -> str:
        if not token[1] or token[1] in {*_WORDS, *_FUNCTIONS, *_CONSTANTS}:
            return token[0]
        self._keys.append(token[1])
        return f"_{len(self._keys) - 1}"

    def _error(self, cause: str) -> UsageError:
        return UsageError(f"sweep.where={self._text}: {cause}")

    def _value(self, node: ast.expr, lookup: Lookup) -> Any:
        def of(part: ast.expr) -> Any:
            return self._value(part, lookup)

        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name[0] == "_":
                return lookup(self._keys[int(name[1:])])
            case ast.Name(name):
                return _CONSTANTS[name]
            case ast.List(items) | ast.Tuple(items):
                return list(map(of, items))
            case ast.Call(ast.Name(name), arguments):
                return _FUNCTIONS[name](*map(of, arguments))
            case ast.IfExp(test, then, otherwise):
                return of(then if of(test) else otherwise)
            case ast.BoolOp(how, parts):
                return (all if isinstance(how, ast.And) else any)(map(of, parts))
            case ast.UnaryOp(how, part):
                return not of(part) if isinstance(how, ast.Not) else -of(part)
            case ast.BinOp(left, how, right):
                sides = of(left), of(right)
                if not all(isinstance(side, int | float) for side in sides):
                    raise TypeError(f"arithmetic takes numbers, and has {sides[0]!r}, {sides[1]!r}")
                return _ARITHMETIC[type(how)](*sides)
        assert isinstance(node, ast.Compare)
        steps = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        return all(_COMPARISONS[type(how)](of(left), of(right)) for left, how, right in steps)
