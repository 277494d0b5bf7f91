"""What a template's kernel is given, for each op. Sizes are C++ in terms of the dimensions."""

from dataclasses import dataclass, field

from orchestrator.ops.base import Problem
from orchestrator.ops.gemm import Conv2d, Matmul
from orchestrator.ops.masked_matmul import MaskedMatmul
from orchestrator.ops.norm import RowOp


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
