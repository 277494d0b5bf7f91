"""Judges a kernel's output on hard inputs. It looks for overflow and cancellation, not rounding."""

import functools

import numpy as np

from orchestrator.measure.bench import Bench
from orchestrator.measure.buffers import Inputs
from orchestrator.measure.check import checks_of
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.hard_inputs import LOWEST, HardInputs
from orchestrator.planning.planners import Layout
from orchestrator.util.errors import StageError, Status, UsageError

_TOLERANCE = 0.05
_REFERENCE_TOLERANCE = 0.005  # A reference that only just passes says little.
# Where rounding decides a result, as near a tie, the reference is right in some blocks by luck. So
# a kernel may miss this share of them, and the share that the reference misses itself.
_LUCKY_SHARE = 0.25


def verify_hard(
    bench: Bench,
    problem: Problem,
    layout: Layout,
    inputs: Inputs,
    hard: HardInputs,
    outputs: dict[str, Array],
) -> None:
    """Raises `wrong_result` if an output fails."""
    checks = functools.partial(checks_of, bench, problem, layout)
    if hard.always_computable:
        for name, check in checks(inputs.values.masked, gain=hard.gain).items():
            check.relative_error(outputs[name], max(check.tolerance, _TOLERANCE))
        return
    with np.errstate(all="ignore"):
        try:
            exact = checks(inputs.values.masked, keep=True)
        except UsageError:  # The user's reference refuses such inputs.
            return
        for name, check in exact.items():
            fit = check.blocks_within(-LOWEST.get(check.dtype, -np.inf))
            wrong = fit & ~check.right_blocks(outputs[name], max(check.tolerance, _TOLERANCE))
            if not wrong.any():  # In 16 bits a reference can be slow, so it runs only if it must.
                continue
            try:
                rounded = checks(inputs.masked(inputs.arrays))[name]
                limit = max(check.tolerance, _REFERENCE_TOLERANCE)
                right = fit & check.right_blocks(rounded, limit)
            except Exception:  # It was written for float64, and may fail in any way without.
                return
            missed, judged = (wrong & right).sum(), right.sum()
            if missed > (_LUCKY_SHARE + 1 - judged / fit.sum()) * judged:
                blocks = f"{missed} of the {judged} blocks in which the reference is right"
                message = f"the kernel is wrong in {blocks} in {problem.dtype}"
                raise StageError(Status.WRONG_RESULT, message)
