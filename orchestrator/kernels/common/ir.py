"""The values, buffers and statements of which TVM's kernels are made. See docs/kernels.md.

A kernel is a Python function. It runs once, at build time, and each call into this module adds to
TVM's IR. So Python's own `if`, `for` and `=` act at build time, and `when`, `serial` and a store
into a buffer act at run time. Where the two could be confused, a `TraceError` is raised.
"""

import functools
import importlib
import inspect
import linecache
import math
import operator
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Never, TypeAlias

from orchestrator.kernels.common.tvm_recipe import BufferType, Parameters, Pointer, Scalar
from orchestrator.ops.base import ITEM_BYTES

Int: TypeAlias = "Value | int"
Number: TypeAlias = "Value | float"
Condition: TypeAlias = "Value | bool"
Index: TypeAlias = "Int | tuple[Int, ...]"

_ASSIGNMENT = re.compile(r"\s*(?:for )?(?:\w+\.)?_?([A-Za-z]\w*)(?: =| in) ")
# TVM's CUDA has no wide vectors of 16-bit floats, so so many of them move as these.
_WORDS = {1: "uint16", 2: "uint32", 4: "uint32x2", 8: "uint32x4"}
_ANY_SIZE = 2**48


class TraceError(Exception):
    """A kernel's Python would not do at run time what it seems to say."""


class _Builder:
    """TVM's IR builder, imported at its first use, since the driver imports kernels too."""

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, getattr(importlib.import_module("tvm.tirx.script.builder"), name))
        return getattr(self, name)


T = _Builder()  # For the modules of this folder. A kernel has no need of it.


class _State(threading.local):
    def __init__(self) -> None:
        self.scopes: list[object] = []  # The run-time loops and branches that are open.
        self.effects = 0  # Counts the statements after which memory may hold something else.
        self.last_if: Any = None  # It stays open until the next statement, for an `otherwise`.
        self.on_gpu = False


_state = _State()


def _operator(function: Callable[[Any, Any], Any]) -> Callable[["Value", Number], "Value"]:
    return lambda value, other: apply(function, value, _like(other, value))


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[["Value", Number], "Value"]:
    return _operator(lambda value, other: function(other, value))


class Value:
    """A scalar or a vector that is known at run time.

    It is an expression, which each statement that uses it computes anew. `let` keeps its value.
    """

    def __init__(self, expr: Any, loads: bool = False) -> None:
        self._expr, self.loads = expr, loads
        self._scope, self._effects = _state.scopes[-1], _state.effects

    @property
    def expr(self) -> Any:
        if self._scope not in _state.scopes:
            raise TraceError("a value is used after its loop or branch: keep it in a Variable")
        if self.loads and self._effects != _state.effects:
            raise TraceError("a load is used after a later statement: keep its value with `let`")
        return self._expr

    @property
    def dtype(self) -> str:
        return str(self._expr.ty.dtype)

    @property
    def lanes(self) -> int:
        return int(self.dtype.partition("x")[2] or 1)

    def to(self, dtype: str) -> "Value":
        """Each lane, converted."""
        return apply(T.Cast, vector_of(dtype, self.lanes), self)

    def bits_as(self, dtype: str) -> "Value":
        return apply(T.reinterpret, vector_of(dtype, self.lanes), self)

    def as_address(self) -> "Value":
        return apply(T.reinterpret, "handle", self)

    def __bool__(self) -> Never:
        raise TraceError("Python can't test a run-time value: use `when`, `select`, `&` or `|`")

    def __and__(self, other: Int) -> "Value":
        if other is True:
            return self
        return apply(T.And if self.dtype == "bool" else operator.and_, self, _like(other, self))

    def __or__(self, other: Int) -> "Value":
        if other is False:
            return self
        return apply(T.Or if self.dtype == "bool" else operator.or_, self, _like(other, self))

    __rand__, __ror__ = __and__, __or__
    __add__, __radd__ = _operator(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _operator(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _operator(operator.mul), _reflected(operator.mul)
    __xor__, __rxor__ = _operator(operator.xor), _reflected(operator.xor)
    __lshift__, __rlshift__ = _operator(operator.lshift), _reflected(operator.lshift)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __mod__ = _operator(operator.floordiv), _operator(operator.mod)
    __rshift__, __rrshift__ = _operator(operator.rshift), _reflected(operator.rshift)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)

    def __eq__(self, other: Number) -> "Value":  # type: ignore[override]
        """TVM's own == is False to Python, whatever the values."""
        return apply(lambda a, b: a.equal(b), self, _like(other, self))

    def __ne__(self, other: Number) -> "Value":  # type: ignore[override]
        return apply(T.Not, self == other)


class Buffer:
    """An operand, a table, or memory of the kernel's own. Its indices aren't checked."""

    def __init__(self, buffer: Any, shape: tuple[int, ...], dtype: str, scope: str) -> None:
        self.tvm, self.shape, self.dtype, self._scope = buffer, shape, dtype, scope

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # Even if it is empty, so that `if gamma:` tests an optional operand.

    def __iter__(self) -> Never:
        raise TraceError("Python can't iterate over a buffer: use `serial` or `unroll`")

    def __getitem__(self, index: Index) -> Value:
        return Value(self.tvm[tuple(map(_expr, _indices(index)))], loads=True)

    def __setitem__(self, index: Index, value: Number) -> None:
        if not isinstance(value, Value):
            value = constant(value, self[index].dtype)
        _effect(T.buffer_store, self.tvm, value.expr, list(map(_expr, _indices(index))))

    def address(self, *index: Int) -> Value:
        return apply(lambda *at: T.address_of(self.tvm[at]), *index)

    def slice(self, start: Int, count: int) -> list[Value]:
        """Neighbouring elements, such as the registers that an instruction takes."""
        return [self[start + offset] for offset in range(count)]

    def fill(self, value: float) -> None:
        for element in unroll(len(self)):
            self[element] = value

    def number_of(self, *index: Int) -> Value:
        """An element's address as an int64, for a kernel's own arithmetic."""
        return apply(T.reinterpret, "int64", self.address(*index))

    def view(self, dtype: str, size: int) -> "Buffer":
        _end_if()
        shape = (T.int64(size) if self._scope == "global" else size,)
        view = T.decl_buffer(shape, dtype, data=self.tvm.data, scope=self._scope)
        return Buffer(_named(view, f"{self.tvm.name}_view"), (size,), dtype, self._scope)

    def in_pieces(self, count: int) -> "Buffer":
        """A view whose elements are so many values each, and move in one instruction."""
        wide = vector_of(self.dtype, count) if self.dtype == "float32" else _WORDS[count]
        return self.view(wide, math.prod(self.shape) // count)

    def load_piece(self, index: Int, count: int) -> "Buffer":
        """A thread's own copy of the element `index` of `in_pieces(count)`."""
        piece = allocate(self.dtype, count)
        piece.in_pieces(count)[0] = self.in_pieces(count)[index]
        return piece

    def store_piece(self, index: Int, piece: "Buffer") -> None:
        self.in_pieces(len(piece))[index] = piece.in_pieces(len(piece))[0]


class Variable(Value):
    """A scalar or a vector that changes at run time. Each use reads it anew."""

    def __init__(self, dtype: str, initial: "Number | None" = None) -> None:
        self._buffer = allocate(dtype, 1)
        super().__init__(self._buffer[0].expr, loads=True)
        if initial is not None:
            self.set(initial)

    @property
    def expr(self) -> Any:
        return self._expr

    def set(self, value: Number) -> None:
        self._buffer[0] = value

    def _assign(self, other: object) -> Never:
        raise TraceError("`+=` and its like would only rebind the name: use Variable.set")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ixor__ = __ior__ = __iand__ = _assign


def vector_of(dtype: str, lanes: int) -> str:
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def constant(value: float, dtype: str) -> Value:
    """In each lane, if the type is a vector's."""
    scalar, _, lanes = dtype.partition("x")
    expr = getattr(T, scalar)(value)
    return Value(T.Broadcast(expr, int(lanes)) if lanes else expr)


def apply(function: Callable[..., Any], *operands: object) -> Value:
    """One of TVM's expressions. An instruction that has an effect goes to `emit`."""
    loads = any(isinstance(operand, Value) and operand.loads for operand in operands)
    return Value(function(*map(_expr, operands)), loads)


def emit(instruction: Callable[..., Any], *operands: object) -> None:
    _effect(T.evaluate, instruction(*map(_expr, operands)))


def let(value: Int) -> Value:
    """Its value as of here. TVM may compute it again at each use, unless it has a load in it."""
    _end_if()
    return Value(_named(T.bind(T.int32(value) if isinstance(value, int) else value.expr)))


def once(value: Value) -> Value:
    """As `let`, but it is never computed again."""
    return let(Variable(value.dtype, value))


def allocate(dtype: str, *shape: int, scope: str = "", align: int = -1) -> Buffer:
    """By default a thread's own memory, which is registers where all its indices are constants."""
    _end_if()
    # On a CPU, TVM puts small global buffers on the stack, and local ones on the heap.
    scope = scope or ("local" if _state.on_gpu else "global")
    sides = (T.int64(shape[0]), *shape[1:]) if math.prod(shape) >= 2**31 else shape
    buffer = T.alloc_buffer(sides, dtype, scope=scope, align=align)
    return Buffer(_named(buffer), shape, dtype, scope)


def minimum(a: Number, b: Number) -> Value:
    return apply(T.min, a, b)


def maximum(a: Number, b: Number) -> Value:
    """Of NaN and a number it may return either."""
    return apply(T.max, a, b)


def divide(a: Int, b: Int) -> tuple[Value, Value]:
    """The quotient and the rest, of numbers that aren't negative. `//` would allow for a sign."""
    a, b = let(a), let(b)
    quotient = once(apply(T.truncdiv, a, b))
    return quotient, let(a - quotient * b)


def popcount(bits: Value) -> Value:
    return apply(T.popcount, bits.bits_as("uint32")).to("int32")


def sqrt(value: Value) -> Value:
    return apply(T.sqrt, value)


def select(condition: Condition, a: Number, b: Number) -> Value:
    """Both are computed."""
    if condition is True and isinstance(a, Value):
        return a
    return apply(T.Select, _test(condition), _like(a, b), _like(b, a))


def load_if(condition: Condition, value: Value, otherwise: float = 0) -> Value:
    """Unlike `select`, it touches no memory where the condition fails."""
    return apply(T.if_then_else, _test(condition), value, _like(otherwise, value))


def below(index: Value, end: int, may_pass: int) -> Condition:
    """A bounds check, which is left out unless the index may pass the end."""
    return index < end if may_pass else True


def serial(*bounds: Int, rolled: bool = False) -> Iterator[Value]:
    """A run-time loop to an end, or from a start to an end. A `rolled` one is never unrolled."""
    known = [bound for bound in bounds if isinstance(bound, int)]
    if len(known) == len(bounds) and not range(*known):
        return iter(())
    return _loop(T.serial(*map(_expr, bounds), unroll=False if rolled else None))


def unroll(*bounds: int) -> Iterator[Value]:
    """A loop that TVM unrolls. It builds sooner than one over `range`, and stays short in print."""
    return _loop(T.unroll(*bounds))


def parallel(count: Int) -> Iterator[Value]:
    """A loop that a CPU's threads share, each taking an equal run of it."""
    return _loop(T.parallel(_expr(count)))


def break_loop() -> None:
    emit(T.break_loop)


@contextmanager
def when(condition: Condition) -> Iterator[None]:
    """A run-time branch."""
    if condition is True:
        _end_if()
        yield
        _end_if()
        return
    test = _test(condition).expr
    _end_if()
    (branch := T.If(test)).__enter__()
    with _scope(T.Then()):
        yield
    _state.last_if = branch


@contextmanager
def otherwise() -> Iterator[None]:
    branch, _state.last_if = _state.last_if, None
    if branch is None:
        raise TraceError("`otherwise` must come right after the `when` of a run-time value")
    with _scope(T.Else()):
        yield
    branch.__exit__(None, None, None)


def enter(frame: Any, on_gpu: bool = False) -> Any:
    """Open one of TVM's frames for the rest of the kernel."""
    _end_if()
    _state.on_gpu |= on_gpu
    frame.add_callback(functools.partial(frame.__exit__, None, None, None))
    variable = frame.__enter__()
    return _named(variable) if hasattr(variable, "name") else None


def trace(kernel: Callable[..., None], name: str, types: Parameters) -> Any:
    """Call the kernel with an argument of each type, and return the PrimFunc that it has built."""
    from tvm.script.ir_builder import IRBuilder

    _State.__init__(_state)
    with IRBuilder() as builder, _scope(T.prim_func()):
        T.func_name(name)
        T.func_attr({"tirx.noalias": True})
        declared = {own: T.arg(own, _declaration(kind)) for own, kind in types.items()}
        kernel(**{own: _argument(declared[own], kind) for own, kind in types.items()})
    return builder.get()


def _declaration(kind: BufferType | Pointer | Scalar) -> Any:
    if isinstance(kind, Scalar):
        return getattr(T, kind.dtype)()
    if isinstance(kind, Pointer):
        return T.handle(kind.element, "global")
    return T.buffer(kind.shape if kind.is_table else tuple(map(T.int64, kind.shape)), kind.dtype)


def _argument(declared: Any, kind: BufferType | Pointer | Scalar) -> Buffer | Value:
    if isinstance(kind, Scalar):
        return Value(declared)
    if isinstance(kind, BufferType):
        return Buffer(declared, kind.shape, kind.dtype, "global")
    align = ITEM_BYTES[kind.element]
    view = T.decl_buffer((T.int64(_ANY_SIZE),), kind.element, data=declared, align=align)
    return Buffer(_named(view, declared.name), (_ANY_SIZE,), kind.element, "global")


def _expr(operand: object) -> Any:
    if isinstance(operand, Value):
        return operand.expr
    return T.float32(operand) if isinstance(operand, float) else operand


def _like(number: Number, model: Number) -> Number:
    """A Python number takes the type of the value that it meets. A large one stays 64 bits wide."""
    if isinstance(number, Value) or not isinstance(model, Value):
        return number
    if isinstance(number, float) and "float" not in model.dtype:
        raise TraceError(f"{number} meets a value of {model.dtype}: convert that with `to`")
    return number if model.dtype == "int32" else constant(number, model.dtype)


def _test(condition: Condition) -> Value:
    return condition if isinstance(condition, Value) else constant(condition, "bool")


def _indices(index: Index) -> tuple[Int, ...]:
    return index if isinstance(index, tuple) else (index,)


def _effect(statement: Callable[..., None], *arguments: object) -> None:
    _end_if()
    statement(*arguments)
    _state.effects += 1


def _end_if() -> None:
    branch, _state.last_if = _state.last_if, None
    if branch is not None:
        branch.__exit__(None, None, None)


@contextmanager
def _scope(frame: Any) -> Iterator[Any]:
    _end_if()
    _state.scopes.append(own := object())
    with frame as variable:
        yield variable
        if _state.scopes.pop() is not own:
            raise TraceError("Python's `break` or `return` left a run-time loop: use `break_loop`")
        _end_if()


def _loop(frame: Any) -> Iterator[Value]:
    with _scope(frame) as index:
        _state.effects += 1  # What was loaded before the loop may change from turn to turn.
        yield Value(_named(index))


def _named(variable: Any, name: str = "") -> Any:
    from tvm.script.ir_builder import IRBuilder

    IRBuilder.name(name or _assigned_name(), variable)
    return variable


def _assigned_name() -> str:
    """What the kernel's Python calls the new value. It only helps readers of the generated code."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if frame.f_code.co_filename != __file__ and not line.lstrip().startswith("return "):
            break
    return found[1] if (found := _ASSIGNMENT.match(line)) else "value"
