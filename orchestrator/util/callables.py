"""A Python callable as bytes for another process, with a key that follows its code and values."""

import dis
import functools
import hashlib
import inspect
import io
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib import metadata
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from orchestrator.util import devices, user_modules
from orchestrator.util.caches import per_sweep
from orchestrator.util.errors import UsageError, cause_of
from orchestrator.util.keys import PACKAGE, code_digest, digest
from orchestrator.util.sources import triton_kernels
from orchestrator.util.user_modules import UserModule

# What Python keeps in a class or module by itself.
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__firstlineno__", "__slotnames__"}
_BOOKKEEPING |= {"_abc_impl", "__dataclass_fields__", "__dataclass_params__", "__annotations__"}


@dataclass(frozen=True)
class Pickled:
    """It holds the values that the callable captured when this was made."""

    payload: bytes = field(repr=False)
    key: str
    source: str = field(repr=False)  # For readers, where Python can find it.
    imports: tuple[UserModule, ...] = field(repr=False)  # Those that it imports as it runs.


@dataclass(frozen=True)
class Unkeyed:
    """A value that travels with a callable, and is no part of its key."""

    value: Any


def pickled(function: Callable[..., Any] | dict[str, Any], name: str) -> Pickled:
    """The user's own functions and classes go by value, and those of libraries by name.

    Some compilers' decorators make objects that can't be pickled. A worker then imports the user's
    modules itself.
    """
    try:
        return _pickled(function, Content())
    except Exception as error:  # What it captures is the user's, and may raise anything.
        with suppress(Exception):
            return _pickled(function, Content(by_name=True))
        raise UsageError(f"{name} cannot be sent to a worker process: {cause_of(error)}") from error


def _pickled(function: Any, content: "Content") -> Pickled:
    key, source, payload = digest(content.of(function)), "", io.BytesIO()
    with suppress(OSError, TypeError):
        source = inspect.getsource(function)
    with ExitStack() as registered:
        by_value = cloudpickle.list_registry_pickle_by_value()
        for module in (content.own & sys.modules.keys()) - by_value - {"__main__"}:
            cloudpickle.register_pickle_by_value(sys.modules[module])
            registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[module])
        _Pickler(payload, content).dump(function)
    return Pickled(payload.getvalue(), key, source, tuple(content.imports))


class Content:
    """Describes an object by plain values. Addresses, file names and line numbers don't count."""

    def __init__(self, by_name: bool = False) -> None:
        """With `by_name`, what the user's modules define counts by their files."""
        self._by_name = by_name
        self.own: set[str] = set()  # The user's modules that it has met.
        self.imports: list[UserModule] = []
        self._open: list[object] = []  # The objects that it is inside of.

    def of(self, value: Any) -> object:
        if value is None or value is ... or type(value) in (bool, int, float, complex, str):
            return repr(value)
        for depth, outer in enumerate(self._open):
            if outer is value:
                return "cycle", depth
        self._open.append(value)
        try:
            return digest(type(value).__qualname__, self._parts(value))
        finally:
            self._open.pop()

    def reduced(self, value: Any) -> tuple[Any, ...] | None:
        """Where pickle's own way won't do."""
        if triton_kernels.is_kernel(value):
            return triton_kernels.reduced(value)
        if self._by_name and (name := self._globals.get(id(value))):
            return pkgutil.resolve_name, (name,)
        return None

    @functools.cached_property
    def _globals(self) -> dict[int, str]:
        """Where the user's modules have each of their callables, by its id."""
        files = {
            n: getattr(m, "__dict__", {}).get("__file__") for n, m in list(sys.modules.items())
        }
        modules = (n for n, file in files.items() if file and "-packages" not in str(file))
        return {
            id(value): f"{module}:{name}"
            for module in sorted(modules)
            if module != "__main__" and _is_users(module.partition(".")[0])
            for name, value in vars(sys.modules[module]).items()
            if callable(value) and not isinstance(value, type)
        }

    def _parts(self, value: Any) -> object:
        if isinstance(value, Unkeyed):
            return None
        if type(value) in (bytes, bytearray):
            return hashlib.sha256(value).hexdigest()
        if type(value) in (list, tuple):
            return list(map(self.of, value))
        if type(value) is dict:
            return list(map(self.of, value.items()))
        if type(value) in (set, frozenset):
            return sorted(map(self.of, value), key=str)
        if type(value) is np.ndarray and value.dtype.kind in "biufc":
            return value, value.strides
        if type(value).__name__ in ("UntypedStorage", "TypedStorage"):  # Their pickles differ.
            with warnings.catch_warnings(action="ignore"):  # Torch pickles the deprecated kind.
                raw, dtype = value.untyped(), str(getattr(value, "dtype", ""))
            torch = sys.modules["torch"]
            return torch.empty(0, dtype=torch.uint8).set_(raw.cpu()).numpy(), dtype, raw.device.type
        if isinstance(value, CodeType):
            shape = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames
            parts = value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, shape
            return self.of(parts)
        if isinstance(value, ModuleType):
            return self._module(value.__name__)
        if self._by_name and (named := self.reduced(value)) and named[0] is pkgutil.resolve_name:
            return named[1], self._imported(named[1][0].partition(":")[0])
        if isinstance(value, FunctionType | type):
            return self._definition(value)
        if isinstance(value, staticmethod | classmethod):
            return self.of(value.__func__)
        if isinstance(value, property):
            return self.of((value.fget, value.fset))
        reducers: Any = cloudpickle.Pickler.dispatch_table
        reduced = self.reduced(value) or reducers.get(type(value), _reduced_as_usual)(value)
        if isinstance(reduced, str):  # A global, such as a built-in function.
            return reduced, _versions(getattr(value, "__module__", None) or "")
        return [self.of(list(part) if isinstance(part, Iterator) else part) for part in reduced]

    def _definition(self, value: Any) -> object:
        module, name = value.__module__ or "", value.__qualname__
        if not self._is_own(module) and "<" not in name:
            return module, name, self._imported(module) if self._by_name else _versions(module)
        if isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING}
            return self.of((value.__bases__, members))
        instructions = [i for code in codes_in(value.__code__) for i in dis.get_instructions(code)]
        names = sorted({i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        used = {name: value.__globals__[name] for name in names if name in value.__globals__}
        imported = [self._imported(i.argval) for i in instructions if i.opname == "IMPORT_NAME"]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = value.__defaults__, value.__kwdefaults__, vars(value)
        return self.of((value.__code__, used, cells, defaults, imported))

    def _module(self, name: str) -> object:
        if not self._is_own(name):
            return name, self._imported(name) if self._by_name else _versions(name)
        members = vars(sys.modules[name]).items()
        return self.of({key: member for key, member in members if not key.startswith("__")})

    def _imported(self, name: str) -> object:
        """The worker will import it from its file."""
        modules = user_modules.reached_from(user_modules.find(name, sys.path))
        self.imports += modules
        return code_digest(m.file for m in modules if m.file) if modules else _versions(name)

    def _is_own(self, module: str) -> bool:
        is_own = module not in sys.modules or module == "__main__"
        is_own = is_own or user_modules.is_off_the_path(module)
        is_own = is_own or (not self._by_name and _is_users(module))
        self.own |= {module} if is_own else set()
        return is_own


def _reduced_as_usual(value: Any) -> Any:
    return value.__reduce_ex__(4)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, content: Content) -> None:
        super().__init__(file)
        self._content = content

    def reducer_override(self, value: Any) -> Any:
        return self._content.reduced(value) or super().reducer_override(value)


@per_sweep
def _is_users(module: str) -> bool:
    return user_modules.find(module, sys.path) is not None


@per_sweep
def _versions(module: str) -> list[str]:
    if (package := module.partition(".")[0]) in sys.stdlib_module_names or not package:
        return []
    # Finding out which distribution has a package takes up to seconds, and most share its name.
    if package == PACKAGE.name:
        return [devices.version("kernelsweep")]
    if (version := devices.version(package)) != "absent":
        return [version]
    return [devices.version(name) for name in _distributions().get(package, ())]


_distributions = functools.cache(metadata.packages_distributions)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)
