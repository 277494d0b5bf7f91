"""Judges a kernel's output on hard inputs. It looks for overflow and cancellation, not rounding."""

import numpy as np

from orchestrator.errors import StageError, Status, UsageError
from orchestrator.measure.bench import Bench
from orchestrator.measure.buffers import Inputs
from orchestrator.measure.check import Check
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.hard_inputs import LOWEST, HardInputs
from orchestrator.planning.base import Layout

_TOLERANCE = 0.05
_REFERENCE_TOLERANCE = 0.005  # A reference that only just passes says little.
# Where rounding decides a result, as near a tie, the reference is right in some blocks by luck. So
# a kernel may miss this share of them, and the share that the reference misses itself.
_LUCKY_SHARE = 0.25


def verify_hard(
    bench: Bench, problem: Problem, layout: Layout, inputs: Inputs, hard: HardInputs, output: Array
) -> None:
    """Raises `wrong_result` if the output fails."""
    usual = problem.op.tolerance(problem.dtype)
    if hard.always_computable:
        check = Check(bench, problem, layout, inputs.values.masked, keep=False, gain=hard.gain)
        check.relative_error(output, max(usual, _TOLERANCE))
        return
    with np.errstate(all="ignore"):
        try:
            exact = Check(bench, problem, layout, inputs.values.masked, keep=True)
        except UsageError:  # The user's reference refuses such inputs.
            return
        fit = exact.blocks_within(-LOWEST.get(problem.output_dtype, -np.inf))
        wrong = fit & ~exact.right_blocks(output, max(usual, _TOLERANCE))
        if not wrong.any():  # In 16 bits a reference can be slow, so it runs only if it must.
            return
        try:
            rounded = Check(bench, problem, layout, inputs.masked(inputs.arrays), keep=False)
            right = fit & exact.right_blocks(rounded, max(usual, _REFERENCE_TOLERANCE))
        except Exception:  # It was written for float64, and may fail in any way without.
            return
    missed, judged = (wrong & right).sum(), right.sum()
    if missed > (_LUCKY_SHARE + 1 - judged / fit.sum()) * judged:
        message = f"the kernel is wrong in {missed} of the {judged} blocks in which the reference"
        raise StageError(Status.WRONG_RESULT, f"{message} is right in {problem.dtype}")
