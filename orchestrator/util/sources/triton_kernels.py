"""A live Triton kernel as a file of its own, so that one from a script or a notebook can travel."""

import ast
import builtins
import importlib
import inspect
import math
import sys
import textwrap
from types import ModuleType
from typing import Any

from orchestrator.util.errors import UsageError
from orchestrator.util.sources import module_of

_JIT_OPTIONS = "do_not_specialize", "do_not_specialize_on_alignment", "noinline", "debug"
_LIBRARIES = {"triton", "numpy", "torch", *sys.stdlib_module_names}


def is_kernel(value: object) -> bool:
    """With or without `@triton.autotune` and `@triton.heuristics`."""
    return any(cls.__name__ == "KernelInterface" for cls in type(value).__mro__)


def is_tuner(layer: object) -> bool:
    """Whether this decorator is `@triton.autotune`."""
    return hasattr(layer, "configs")


def layers(kernel: Any) -> list[Any]:
    """Its decorators from the outermost, which end with that of `@triton.jit`."""
    return [kernel, *layers(kernel.fn)] if is_kernel(kernel) else []


def rebuilt(source: str, name: str) -> Any:
    """Stored pickles of callables name this function, so it must stay where it is."""
    return getattr(module_of(source), name)


def reduced(kernel: Any) -> tuple[Any, ...]:
    """For pickle. What the kernel has compiled or tuned so far stays behind."""
    if is_tuner(kernel):
        hooks = [
            getattr(kernel, hook) if getattr(kernel, f"user_defined_{hook}") else None
            for hook in ("pre_hook", "post_hook")
        ]
        pruning = {"perf_model": kernel.perf_model, "top_k": kernel.configs_top_k}
        pruning["early_config_prune"] = kernel.early_config_prune
        names = kernel.keys, kernel.reset_to_zero, kernel.restore_value
        return type(kernel), (kernel.fn, kernel.arg_names, kernel.configs, *names, *hooks, pruning)
    if is_kernel(kernel.fn):
        return type(kernel), (kernel.fn, kernel.arg_names, kernel.values)
    return rebuilt, (source_of(kernel), kernel.fn.__name__)


def source_of(kernel: Any) -> str:
    """The `@triton.jit` function under its own name, after all that it uses."""
    file = _File()
    file.name_of(kernel, kernel.fn.__name__)
    return "\n\n".join(["import triton\nimport triton.language as tl", *file.statements]) + "\n"


class _File:
    """Gives each value that a kernel reaches one global name."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        triton = importlib.import_module("triton")
        self.values: dict[str, object] = {"triton": triton, "tl": triton.language}

    def name_of(self, value: object, wanted: str, hidden: frozenset[str] = frozenset()) -> str:
        """`hidden` are the names of the locals where it is used."""
        while self.values.get(wanted, value) is not value or wanted in hidden:
            wanted += "_"
        if wanted not in self.values:
            self.values[wanted] = value
            self.statements.append(self._definition(value, wanted))
        return wanted

    def _definition(self, value: Any, name: str) -> str:
        if isinstance(value, ModuleType):
            return f"import {value.__name__} as {name}"
        is_compiled = is_kernel(value) or type(value).__name__ == "ConstexprFunction"
        origin = value.fn if is_compiled else value
        module, own = getattr(origin, "__module__", ""), getattr(origin, "__name__", "")
        if _is_library(module) and getattr(sys.modules.get(module), own, None) is value:
            return f"from {module} import {own} as {name}"
        return self._function(value, name) if is_compiled else f"{name} = {_literal(value, name)}"

    def _function(self, compiled: Any, name: str) -> str:
        function = compiled.fn
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        assert isinstance(tree, ast.FunctionDef)
        tree.name, tree.decorator_list = name, []
        text = ast.unparse(_Globals(self, function).visit(tree))
        if not is_kernel(compiled):
            return f"@triton.constexpr_function\n{text}"
        # The interpreter keeps the options in `kwargs`.
        given = getattr(compiled, "kwargs", None) or vars(compiled)
        options = ", ".join(f"{key}={given[key]!r}" for key in _JIT_OPTIONS if given.get(key))
        return f"@triton.jit{f'({options})' if options else ''}\n{text}"


class _Globals(ast.NodeTransformer):
    """Renames what a function takes from its module or its closure to the file's names."""

    def __init__(self, file: _File, function: Any) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        closure = dict(zip(code.co_freevars, (cell.cell_contents for cell in cells), strict=True))
        self._file, self._locals = file, frozenset((*code.co_varnames, *code.co_cellvars))
        self._scope = function.__globals__ | closure

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._renamed(node, node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """A module of the user's doesn't travel, so the file gets that member of it."""
        owner = self._value(node.value)
        if isinstance(owner, ModuleType) and not _is_library(owner.__name__):
            return self._renamed(node, node.attr)
        return self.generic_visit(node)

    def _renamed(self, node: ast.expr, name: str) -> ast.AST:
        if (value := self._value(node)) is builtins:
            return node
        return ast.Name(self._file.name_of(value, name, self._locals))

    def _value(self, node: ast.expr) -> object:
        """The module `builtins` stands for what is no global."""
        if isinstance(node, ast.Name) and node.id not in self._locals:
            return self._scope.get(node.id, builtins)
        if isinstance(node, ast.Attribute) and isinstance(
            of := self._value(node.value), ModuleType
        ):
            return builtins if of is builtins else getattr(of, node.attr, builtins)
        return builtins


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _literal(value: Any, name: str) -> str:
    language = sys.modules["triton.language"]
    if isinstance(value, language.constexpr):
        return f"tl.constexpr({_literal(value.value, name)})"
    if type(value) is language.dtype:
        return f"tl.dtype({value.name!r})"
    if type(value) is tuple:
        return f"({''.join(f'{_literal(part, name)}, ' for part in value)})"
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    if value is None or type(value) in (bool, int, str):
        return repr(value)
    raise UsageError(
        f"a Triton kernel uses {name}, a {type(value).__name__} that can't be written as source: "
        "put the kernel into a file for op=custom"
    )
