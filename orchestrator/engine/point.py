"""One point of a sweep: as the user asked for it, and on the device that it got."""

import functools
import math
import weakref
from dataclasses import dataclass
from typing import Any, Literal, cast

from pydantic import Field

from orchestrator.backends.base import Backend
from orchestrator.backends.custom.function import Baseline
from orchestrator.backends.function import Function
from orchestrator.backends.library.backend import Library
from orchestrator.masks.base import MaskSource
from orchestrator.measure.buffers import least_bytes
from orchestrator.measure.harness import conditions_key
from orchestrator.measure.records import MeasureSettings
from orchestrator.ops.base import ITEM_BYTES, BlockSide, DType, Op, Problem, Size
from orchestrator.ops.custom.given import Given
from orchestrator.ops.strict import check_masks
from orchestrator.ops.user import UserOp
from orchestrator.planning.planners import Csr, Planner
from orchestrator.search.base import Strategy, Tuner
from orchestrator.search.plans import Auto
from orchestrator.util.caches import per_sweep
from orchestrator.util.component import Settings
from orchestrator.util.devices import Device
from orchestrator.util.keys import digest

# On a CPU, one call on a dense copy of more than this would take many seconds.
_MOST_DENSE_BYTES = 2**32


class Timeouts(Settings):
    """The keys under `timeout`, in seconds."""

    generate: float = Field(gt=0, le=1e6)
    compile: float = Field(gt=0, le=1e6)
    measure: float = Field(gt=0, le=1e6)


class Options(Settings):
    """The keys of a point that are not config groups."""

    seq_len: Size
    batch: Size
    heads: Size
    head_dim: Size
    block: BlockSide
    device: Literal["auto", "cpu", "cuda", "rocm"]
    # A part of its name, which may be all digits.
    device_model: str | int | None = None
    rocm_arch: str = Field(default="gfx90a", pattern="^gfx[0-9a-f]+$")
    dtype: Literal["auto", "float32", "float16", "bfloat16"]
    baseline: Literal["library", "own"]
    roofline: bool = False
    strict_masks: bool = False  # `tuned` sets it: a caller will use the kernel's output.
    measure: MeasureSettings
    timeout: Timeouts


@dataclass(frozen=True, eq=False)
class Request:
    """A point's validated config."""

    options: Options
    op: Op
    fitted: dict[str, int]  # The sizes of the op that mask files have set.
    masks: dict[str, MaskSource]  # By config group.
    backend: Backend
    plan: Planner | Strategy
    tuning: Tuner
    choices: dict[str, str]  # The option taken from each config group.
    swept: dict[str, Any]  # This point's values of the keys that vary in the sweep.
    config: dict[str, Any]  # All of it, resolved, for the record.

    def __post_init__(self) -> None:
        if self.options.strict_masks:
            check_masks(self.op, self.config["op"], self.masks, self.options.block)

    @property
    def suits_entries(self) -> bool:
        """Whether a large, very sparse matrix is best stored by entry for this point."""
        has_csr = Csr in self.backend.further_plans and isinstance(self.plan, Auto | Csr)
        return has_csr and self.options.baseline != "own" and not isinstance(self.backend, Function)

    @property
    def mask_choices(self) -> dict[str, str]:
        """The option of each mask, and of each part of one, by its key in the config."""
        return {k: v for k, v in self.choices.items() if k.partition(".")[0] in self.masks}


@dataclass(frozen=True, eq=False)
class Point:
    """A request with its number in the sweep and its device."""

    index: int
    request: Request
    device: Device
    memory: int | None = None  # The bytes of the largest such device, where they are known.

    @property
    def name(self) -> str:
        """What is computed, then what sets the point apart within its sweep."""
        request = self.request
        choices, op = dict(request.choices), request.op
        if op.kind != op.name and "op.pass" not in request.swept:
            choices["op"] = op.kind
        words = [choices[group] for group in ("op", "mask") if group not in request.swept]
        swept = {key: value for key, value in request.swept.items() if value is not None}
        shown = swept or request.fitted or {"seq_len": request.options.seq_len}
        if not op.roles or isinstance(op, UserOp):  # It may have sizes of its own.
            words, shown = [] if "op" in swept else [request.op.kind], swept
        return " ".join([*words, *(f"{key}={value}" for key, value in shown.items())])

    @property
    def dtype(self) -> DType:
        asked = self.request.options.dtype
        if asked != "auto":
            return asked
        return "float32" if self.device.kind == "cpu" else "float16"

    @property
    def dtype_used(self) -> DType:
        """A user's code may have its own. Our problems with masks don't, and are costly to make."""
        op = self.request.op
        return self.dtype if op.roles and not isinstance(op, UserOp) else self.problem.dtype

    @property
    def problem(self) -> Problem:
        last = vars(self).get("_last_problem")  # Hashing its parts takes long, and this is weak.
        if problem := last and last():
            return cast(Problem, problem)
        op = self.request.op if self.request.suits_entries else _preferring_blocks(self.request.op)
        made = _problem(op, self.dtype, tuple(self.request.masks.items()))
        vars(self)["_last_problem"] = weakref.ref(made)
        return made

    @property
    def baseline(self) -> Backend | None:
        """Its dense plan is what the point's kernel is compared with."""
        if self.request.options.baseline == "own":
            return self.request.backend
        if isinstance(self.problem.op, Given):
            return Baseline() if self.problem.op.has_library else None
        return Library() if self.problem.op.has_library and not self.lacks_torch else None

    @functools.cached_property
    def baseline_name(self) -> str | None:
        """What the baseline runs. Speedups over different ones don't compare."""
        if self.request.options.baseline == "own":
            return f"{self.request.choices['backend']} dense"
        is_named = self.baseline and self.dense_fits
        return Library().name_for(self.problem, self.device) if is_named else None

    @functools.cached_property
    def dense_fits(self) -> bool:
        """If not, a sparse library stands in for the dense one."""
        problem, memory = self.problem, self.memory or math.inf
        if self.request.options.baseline == "own" or Csr().unsuited(problem):
            return True
        ((role, mask),), size = problem.masks.items(), ITEM_BYTES[problem.dtype]
        dense = size * math.prod(mask.shape) * problem.op.output_shape()[0]
        if not problem.by_entry:
            return role == "weight" or dense + least_bytes(problem) <= memory
        is_quick = self.device.kind != "cpu" or dense <= _MOST_DENSE_BYTES
        return is_quick and dense + least_bytes(problem) <= memory / 2

    @property
    def lacks_torch(self) -> bool:
        """For the baseline in a user's code."""
        op = self.problem.op
        needs_torch = isinstance(op, UserOp) and not isinstance(op, Given) and op.has_library
        return needs_torch and not self.device.has("torch")

    @property
    def has_roofline(self) -> bool:
        return self.request.options.roofline or self.problem.op.has_roofline

    @functools.cached_property
    def key(self) -> str:
        """Covers all that the point's candidates come from, so it is known without making them."""
        request = self.request
        conditions = conditions_key(self.problem, self.device, request.options.measure)
        kernels = request.backend, request.plan, request.tuning, self.baseline, self.dense_fits
        return digest(conditions, *kernels, self.has_roofline)


@functools.partial(per_sweep, most=1024)
def _preferring_blocks(op: Op) -> Op:
    """Points share the copy, and so its key."""
    return op.preferring_blocks()


@per_sweep
def _in_use() -> "weakref.WeakValueDictionary[object, Problem]":
    """A sweep's masks need not fit in memory together, but those of the points under way stay."""
    return weakref.WeakValueDictionary()


@functools.partial(per_sweep, most=16)
def _problem(op: Op, dtype: DType, masks: tuple[tuple[str, MaskSource], ...]) -> Problem:
    if (problem := _in_use().get((op, dtype, masks))) is None:
        _in_use()[op, dtype, masks] = problem = op.problem(masks[0][1], dtype, **dict(masks[1:]))
    return problem
