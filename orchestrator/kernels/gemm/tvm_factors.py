"""A matmul or a convolution as the product of two factors, for TVM's kernels to read."""

from dataclasses import dataclass

from orchestrator.kernels.common.ir import Buffer, Condition, Int, Value, load_if
from orchestrator.kernels.common.vectors import span
from orchestrator.masks.mask import Pair
from orchestrator.ops.base import Problem
from orchestrator.ops.gemm import Conv2d, Matmul


@dataclass(frozen=True)
class Matrices:
    """A factor that is stored as it is. Its lines are A's rows, or B's columns."""

    lines: int
    k: int
    k_is_last: bool

    def element(self, operand: Buffer, matrix: Value, line: Value, kk: Value) -> Value:
        if self.k_is_last:
            return operand[(matrix * self.lines + line) * self.k + kk]
        return operand[(matrix * self.k + kk) * self.lines + line]

    def is_run(self, line: Value, kk: Value, lanes: int) -> Condition:
        """Whether so many lines lie side by side in memory at this place of k."""
        return not self.k_is_last and line + lanes <= self.lines

    def run(self, operand: Buffer, matrix: Value, line: Value, kk: Value, lanes: int) -> Value:
        return operand[span((matrix * self.k + kk) * self.lines + line, lanes)]


@dataclass(frozen=True)
class Windows:
    """A convolution's right factor, with a line for each output pixel. k is channel and tap."""

    channels: int
    image: Pair
    output: Pair
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    k_is_last = False

    @property
    def lines(self) -> int:
        return self.output[0] * self.output[1]

    @property
    def k(self) -> int:
        return self.channels * self.kernel[0] * self.kernel[1]

    def element(self, operand: Buffer, matrix: Value, line: Value, kk: Value) -> Value:
        return load_if(self._inside(line, kk, 1), operand[self._tap(matrix, line, kk)])

    def is_run(self, line: Value, kk: Value, lanes: int) -> Condition:
        if self.stride[1] > 1:
            return False
        across = self.output[1]
        in_one_row = (line < self.lines) & (line % across + lanes <= across)
        return in_one_row & self._inside(line, kk, lanes)

    def run(self, operand: Buffer, matrix: Value, line: Value, kk: Value, lanes: int) -> Value:
        return operand[span(self._tap(matrix, line, kk), lanes)]

    def _pixel(self, line: Value, kk: Value) -> tuple[Value, Value]:
        (height, width), across = self.kernel, self.output[1]
        y = line // across * self.stride[0] + kk // width % height * self.dilation[0]
        x = line % across * self.stride[1] + kk % width * self.dilation[1]
        return y - self.padding[0], x - self.padding[1]

    def _tap(self, matrix: Value, line: Value, kk: Value) -> Int:
        (y, x), channel = self._pixel(line, kk), kk // (self.kernel[0] * self.kernel[1])
        return ((matrix * self.channels + channel) * self.image[0] + y) * self.image[1] + x

    def _inside(self, line: Value, kk: Value, lanes: int) -> Value:
        y, x = self._pixel(line, kk)
        return (y >= 0) & ((y < self.image[0]) & ((x >= 0) & (x + lanes <= self.image[1])))


Factor = Matrices | Windows


def factors_of(problem: Problem) -> tuple[Matrices, Factor]:
    op, (m, n, k) = problem.op, (problem.sizes[axis] for axis in "mnk")
    if isinstance(op, Matmul):
        return Matrices(m, k, not op.is_transposed("A")), Matrices(n, k, op.is_transposed("B"))
    assert isinstance(op, Conv2d)
    pairs = map(op.pair, ("kernel", "stride", "padding", "dilation"))
    return Matrices(m, k, True), Windows(op.in_channels, (op.height, op.width), op.image, *pairs)
