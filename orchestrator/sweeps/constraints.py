"""`sweep.where`: conditions on a point's keys. They can compute and compare, and run nothing."""

import ast
import re
from collections.abc import Callable

import simpleeval

from orchestrator.util.errors import UsageError

_FUNCTIONS = {"min": min, "max": max, "abs": abs}
_WORDS = {"and", "or", "not", "in", "if", "else", "True", "False", "None", *_FUNCTIONS}
_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
# A text, a number or a key. Keys such as mask.global aren't Python, so each gets a stand-in.
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|\d[\w.]*|([A-Za-z_]\w*(?:\.\w+)*)""")
_REFUSED = ast.Attribute, ast.Subscript, ast.comprehension, ast.keyword, ast.Is, ast.IsNot


class Constraint:
    """One condition, which simpleeval evaluates."""

    def __init__(self, text: str) -> None:
        self._text, self._keys = text, list[str]()
        try:
            self._tree = ast.parse(_TOKEN.sub(self._stand_in, text).strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError) as error:
            raise self._error("it is no expression, such as block <= seq_len / 4") from error
        nodes = list(ast.walk(self._tree))
        called = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
        if called - _FUNCTIONS.keys() or any(isinstance(node, _REFUSED) for node in nodes):
            raise self._error("use keys, arithmetic, comparisons, and, or, not, min, max, abs")

    def holds(self, lookup: Callable[[str], object]) -> bool:
        """`lookup` gives a key's value, or raises KeyError."""
        evaluator = simpleeval.EvalWithCompoundTypes(
            functions=dict(_FUNCTIONS), names=lambda name: lookup(self._keys[int(name.id[1:])])
        )
        try:
            value = evaluator.eval(self._text, self._tree)
        except KeyError as error:
            raise self._error(f"a point has no key {error.args[0]} (a text needs quotes)") from None
        except (TypeError, ValueError, ArithmeticError, simpleeval.InvalidExpression) as error:
            raise self._error(str(error)) from error
        if not isinstance(value, bool):
            raise self._error(f"it gives {value!r}, and not true or false")
        return value

    def _stand_in(self, token: re.Match[str]) -> str:
        if not token[1] or token[1] in _WORDS or token[1] in _CONSTANTS:
            return _CONSTANTS.get(token[0], token[0])
        self._keys.append(token[1])
        return f"_{len(self._keys) - 1}"

    def _error(self, cause: str) -> UsageError:
        return UsageError(f"sweep.where={self._text}: {cause}")
