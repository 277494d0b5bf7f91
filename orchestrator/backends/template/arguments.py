"""What a template's kernel is given: each op's `Args`, and macros for the parameters."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from orchestrator.backends.template.headers import LITERAL
from orchestrator.kernels.common.space import Params, Value
from orchestrator.ops.base import Problem
from orchestrator.ops.gemm import Conv2d, Matmul
from orchestrator.ops.masked_matmul import MaskedMatmul
from orchestrator.ops.norm import RowOp
from orchestrator.util.errors import StageError, Status, UsageError


@dataclass(frozen=True)
class Signature:
    """The dimensions and the operands in a template's `Args`."""

    dimensions: dict[str, int]  # The profiler's arguments, with the problem's values.
    sizes: dict[str, str]  # The elements of each operand.
    derived: dict[str, str] = field(default_factory=dict)  # Further dimensions.
    demands: dict[str, str] = field(default_factory=dict)  # On the dimensions, each with its words.


def signature_of(problem: Problem, blocks: int = 0) -> Signature | None:
    """`blocks` are those of a packed output."""
    op, (batch, m, n) = problem.op, problem.op.output_shape()
    if isinstance(op, RowOp):
        sizes = {name: "rows * cols" if name == "X" else "cols" for name in op.input_shapes()}
        sizes |= {name: "rows * cols" if name == "O" else "rows" for name in problem.outputs}
        return Signature({"rows": m, "cols": n}, sizes)
    if isinstance(op, Matmul):
        sizes = {"A": "batch * m * k", "B": "batch * k * n", "O": "batch * m * n"}
        return Signature({"batch": batch, "m": m, "n": n, "k": op.k}, sizes)
    if isinstance(op, Conv2d):
        return _of_convolution(op)
    if isinstance(op, MaskedMatmul) and list(problem.masks) == ["output"]:
        if op.shared_w or op.shared_i:
            return None
        layouts, packed = problem.layouts, blocks * problem.block["m"] * problem.block["n"]
        sizes = {"W": "batch * m * k", "I": "batch * n * k", "O": f"batch / {layouts} * {packed}"}
        demands = {f"m == {m} && n == {n}": f"the mask is {m} x {n}"}
        if layouts > 1:
            demands[f"batch % {layouts} == 0"] = f"batch must be a multiple of {layouts} heads"
        return Signature({"batch": batch, "m": m, "n": n, "k": op.k}, sizes, demands=demands)
    return None


def _of_convolution(op: Conv2d) -> Signature:
    kernel, stride, padding, dilation = map(op.pair, ("kernel", "stride", "padding", "dilation"))
    derived, demands = {}, {}
    for axis, side in enumerate(("height", "width")):
        lost = dilation[axis] * (kernel[axis] - 1) + 1 - 2 * padding[axis]
        derived[f"out_{side}"] = f"({side} - ({lost})) / {stride[axis]} + 1"
        demands[f"{side} >= {lost}"] = f"{side} must be {lost} or more"
    whole = f"in_channels % {op.groups} == 0 && out_channels % {op.groups} == 0"
    sizes = {
        "X": "batch * in_channels * height * width",
        "W": f"out_channels * (in_channels / {op.groups}) * {kernel[0] * kernel[1]}",
        "O": "batch * out_channels * out_height * out_width",
    }
    dimensions = op.model_dump(include={"batch", "in_channels", "out_channels", "height", "width"})
    return Signature(dimensions, sizes, derived, demands | {whole: "the groups must be equal"})


_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LINE_END = re.compile(r"[\x00-\x08\x0a-\x1f]|(\\|\?\?/)\s*$")
_COMMENT_OR_QUOTE = re.compile(r'//|/\*|"')
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*<.*", re.M)
_PREDEFINED = {"T", "Args", "Stream", "Failure", "REQUIRE", "CHECK", "workspace", "stream"}
_PREDEFINED |= {"launch", "workspace_bytes"}


def require_definable(axes: Mapping[str, Sequence[Value]], key: str = "backend.space") -> None:
    """A value must not end its `#define`, or take the next line into it."""
    for name, values in axes.items():
        if not _NAME.fullmatch(name):
            raise UsageError(f"{key} has {name!r}, which is no name for a macro")
        for text in map(_text, values):
            if _LINE_END.search(text) or _COMMENT_OR_QUOTE.search(LITERAL.sub("", text)):
                raise UsageError(
                    f"{key} has {name}={text!r}, and a macro's value should be one line, "
                    "with no comment, open quote or last backslash"
                )


def require_free(names: Iterable[str], signature: Signature) -> None:
    taken = {*_PREDEFINED, *signature.dimensions, *signature.derived, *signature.sizes}
    for name in sorted(taken.intersection(names)):
        raise UsageError(
            f"backend.space has {name}, which as a macro would hide the {name} that every template "
            "has: rename it, or read it through Jinja"
        )


def unused(names: Iterable[str], codes: Iterable[str]) -> list[str]:
    """Those that none of the codes has. It reads no more of the codes than it must."""
    left, rest = set(names), iter(codes)
    while left and (code := next(rest, None)) is not None:
        left -= set(re.findall(r"\w+", LITERAL.sub(" ", _INCLUDE.sub("", code))))
    return sorted(left)


def around(kernel: str, macros: Params) -> str:
    """They hold for the kernel and its headers alone, so the profiler's own names are safe."""
    defines = (f"#define {name} {_text(value)}\n" for name, value in macros.items())
    return "".join([*defines, kernel, *(f"#undef {name}\n" for name in macros)])


def require_kept(names: Iterable[str], log: str) -> None:
    """The compiler only warns where the code defines one again, and so ignores the parameter."""
    for name in names:
        if found := re.search(rf"^(.*?):? warning: ['\"]{name}['\"] (macro )?redefined", log, re.M):
            message = f"{found[1]}: {name} is a parameter, so define it only under #ifndef {name}"
            raise StageError(Status.COMPILE_ERROR, message, log)


def _text(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
