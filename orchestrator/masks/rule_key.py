"""A key for a rule whose answers follow from its code and from the values that it has captured."""

import builtins
import dis
import random
import re
import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from orchestrator.util.callables import Content, codes_in
from orchestrator.util.keys import digest

# What these modules compute follows from their arguments, but for the names below.
_LIBRARIES = {"numpy", "torch", "math", "operator", "_operator", "functools", "_functools"}
_LIBRARIES |= {"itertools", "bisect", "_bisect", "collections", "dataclasses", "enum", "typing"}
_LIBRARIES |= {"builtins", "copyreg", "types", "abc", "cloudpickle", "__future__"}
_DRAWS = "rand|seed|shuffle|bernoulli|multinomial|binomial|uniform|poisson|dropout|gumbel|rrelu"
_DRAWS += "|exponential_|geometric_|cauchy_|^(log_)?normal_?$|[gG]enerator|^distributions$|^init$"
_READS = "load|file|memmap|fromtxt|fromregex|empty|datetime|^get_|^getenv$|^__(globals|dict)__$"
_READS += "|^(os|sys|io|lib|hub|utils|backends|distributed|current_device|ctypes)$|^is_.*abled$"
_OUTSIDE = re.compile(f"{_DRAWS}|{_READS}")
_BUILTINS = {"open", "input", "eval", "exec", "compile", "globals", "vars", "id", "hash"}
_BUILTINS |= {"__import__", "getattr", "breakpoint", "print"}


class _ImpureError(Exception):
    pass


def rule_key(*parts: object) -> str | None:
    """Of a rule and its arguments. None if it may read anything else, or draw at random."""
    try:
        return digest(_RuleContent().of(parts), sys.version)
    except Exception:  # What it captures is the user's, and may raise anything.
        return None


def random_state() -> str:
    """Of the global generators. A rule that changes it has drawn from one of them."""
    torch = sys.modules.get("torch")
    own = torch.get_rng_state().numpy() if torch else None
    return digest(random.getstate(), np.random.get_state(), own)


class _RuleContent(Content):
    """Follows all code but that of the known libraries, whoever has written it."""

    def _parts(self, value: Any) -> object:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().view(-1)
            return str(value.dtype), list(value.shape), flat.view(torch.uint8).numpy()
        if torch and isinstance(value, torch.nn.Module):
            raise _ImpureError  # Its weights would take too long to hash.
        if isinstance(value, FunctionType) and value.__name__ == "__repr__":
            return None  # That of a dataclass asks for the thread.
        if isinstance(value, ModuleType):
            self._admit(value.__name__)
        elif hasattr(value, "__wrapped__") and not isinstance(value, FunctionType | type):
            return self.of(value.__wrapped__)  # Such as functools.cache, which pickles by name.
        elif callable(value) and hasattr(value, "__name__"):
            module = getattr(value, "__module__", None) or type(value).__module__
            if not self._is_own(module):
                self._admit(module, value.__name__)
            elif not isinstance(value, FunctionType | type) and not hasattr(value, "__func__"):
                raise _ImpureError
        else:
            self._admit(type(value).__module__)
        if isinstance(value, FunctionType) and self._is_own(value.__module__ or ""):
            self._inspect(value)
        elif isinstance(value, FunctionType) and self._is_own(value.__globals__["__name__"]):
            raise _ImpureError  # It only bears the name of a library's function.
        return super()._parts(value)

    def _inspect(self, function: FunctionType) -> None:
        for step in (i for code in codes_in(function.__code__) for i in dis.get_instructions(code)):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
                self._admit("builtins", step.argval)
            elif step.opname == "LOAD_GLOBAL" and step.argval not in function.__globals__:
                self._admit("builtins", step.argval if hasattr(builtins, step.argval) else "open")
            elif step.opname == "IMPORT_NAME" and self._is_own(step.argval):
                raise _ImpureError  # What that module reads as it is imported is not known here.
            elif step.opname == "IMPORT_NAME":
                self._admit(step.argval)

    def _admit(self, module: str, name: str = "") -> None:
        top, *inner = module.split(".")
        if top in sys.stdlib_module_names and top not in _LIBRARIES:
            raise _ImpureError
        is_outside = any(map(_OUTSIDE.search, (*inner, name))) or name in _BUILTINS
        if top in _LIBRARIES and is_outside:
            raise _ImpureError

    def _is_own(self, module: str) -> bool:
        top = module.partition(".")[0]
        return top == "__main__" or not (top in _LIBRARIES or top in sys.stdlib_module_names)
