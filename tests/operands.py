"""An op with every kind of operand, and a back end whose kernel for it can be loaded."""

from typing import ClassVar

import numpy as np

from orchestrator.backends.tvm.backend import Tvm, _toolchain
from orchestrator.extend import Declared, Operand
from orchestrator.kernels.common.program import one_kernel
from orchestrator.masks.patterns import Absent

ROWS, BINS, WIDTH = 40, 6, 8


class ScatterAdd(Declared):
    """Adds each weighted row to the total that its index names, and counts the rows of each."""

    name: ClassVar[str] = "scatter_add"
    family: ClassVar[str] = "scatter_add"

    def operands(self, dtype):
        return {
            "rows": Operand((ROWS, WIDTH), dtype),
            "index": Operand((ROWS,), "int32"),
            "totals": Operand((BINS, WIDTH), dtype, "inout"),
            "counts": Operand((BINS,), "int32", "output"),
        }

    def make_inputs(self, problem, rng):
        return {"index": rng.integers(BINS, size=ROWS)}

    def reference(self, problem, inputs, upload):
        chosen = inputs["index"] == upload(np.arange(BINS)[:, None])
        added = (chosen[:, :, None] * inputs["rows"]).sum(1)
        return {"totals": inputs["totals"] + added, "counts": chosen.sum(1)}

    def flops(self, problem):
        return ROWS * WIDTH


def problem(dtype="float32"):
    return ScatterAdd().problem(Absent(), dtype)


SOURCE = f"""\
@T.prim_func
def scatter_add(
    rows: T.Buffer(({ROWS * WIDTH},), "float32"),
    index: T.Buffer(({ROWS},), "int32"),
    totals: T.Buffer(({BINS * WIDTH},), "float32"),
    counts: T.Buffer(({BINS},), "int32"),
):
    for at in range({BINS}):
        counts[at] = 0
    for row in range({ROWS}):
        counts[index[row]] = counts[index[row]] + 1
        for col in range({WIDTH}):
            to: T.let = index[row] * {WIDTH} + col
            totals[to] = totals[to] + rows[row * {WIDTH} + col]
"""


class Scatter(Tvm):
    """For a CPU."""

    def unsupported(self, problem, device):
        return None

    def generate(self, problem, device, planner, params):
        written = one_kernel(planner, SOURCE, params)
        return self._candidate(written, device.arch, _toolchain(device.arch))
