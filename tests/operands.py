"""An op with every kind of operand, and a back end whose kernel for it can be loaded."""

from typing import ClassVar

import numpy as np

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.extend import Declared, Operand
from orchestrator.kernels.common.ir import serial
from orchestrator.kernels.common.program import one_kernel
from orchestrator.kernels.common.tvm_recipe import operands_of, recipe_for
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


def scatter_add(rows, index, totals, counts):
    counts.fill(0)
    for row in serial(ROWS):
        counts[index[row]] += 1
        for col in serial(WIDTH):
            totals[index[row] * WIDTH + col] += rows[row * WIDTH + col]


class Scatter(Tvm):
    """For a CPU."""

    def unsupported(self, problem, device):
        return None

    def generate(self, problem, device, planner, params):
        recipe = recipe_for(scatter_add, "scatter_add", operands_of(problem), {})
        written = one_kernel(planner, recipe.source, params, recipe)
        return self._candidate(written, device.arch)
