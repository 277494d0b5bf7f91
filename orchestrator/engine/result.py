"""What became of a point, and its row in the results."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.backends.base import Backend
from orchestrator.backends.custom.function import OwnFunction
from orchestrator.backends.library.backend import Library
from orchestrator.backends.mkl.backend import Mkl
from orchestrator.backends.triton.backend import Triton
from orchestrator.engine.point import Point
from orchestrator.masks.patterns import Dense
from orchestrator.measure.records import Timing, Untimed
from orchestrator.measure.roofline import Roofline
from orchestrator.ops.base import Problem
from orchestrator.search.base import Verdict, distinct
from orchestrator.search.steps import Trial
from orchestrator.util.devices import Device
from orchestrator.util.errors import Failure, Status

ROW_FORMAT = 1
Row = dict[str, Any]

PLAN_FIGURES = (
    "tiles",
    "tile_fill",
    "reordered_parts",
    "merged_rows",
    "boxes",
    "boxes_before_merging",
    "boxes_after_merging",
    "padding",
    "builds",
    "split_ms",
    "merge_ms",
    "pricing_ms",
    "build_ms",
    "launches",
)
# A row's figures, which are null where there is nothing to report.
FIGURES = (
    "time_us",
    "time_ci_us",
    "baseline_time_us",
    "baseline_ci_us",
    "speedup",
    "speedup_ci",
    "time_saved",
    "tflops",
    "gbps",
    "roofline_share",
    "peak_tflops",
    "peak_gbps",
    "sparsity",
    "block_sparsity",
    "skipped_work",
    "rel_error",
    "samples",
    "trials",
    "generate_ms",
    "prepare_ms",
    *PLAN_FIGURES,
)


class Solution(NamedTuple):
    """A result without its config, whose masks' sources may be known to the driver alone."""

    problem: Problem
    device: Device
    backend: Backend
    verdict: Verdict


@dataclass(frozen=True)
class Result:
    """A point with the verdict of its search."""

    point: Point
    verdict: Verdict
    cached: bool

    @staticmethod
    def failed(point: Point, failure: Failure) -> "Result":
        """Before any candidate."""
        return Result(point, Verdict(Trial(failure)), cached=False)

    @property
    def solution(self) -> Solution:
        point = self.point
        return Solution(point.problem, point.device, point.request.backend, self.verdict)

    def row(self) -> Row:
        point, request, winner = self.point, self.point.request, self.verdict.winner
        options, failure = request.options, self.verdict.failure
        threads = winner.fewer_threads or point.device.units
        timings = [t for t in (winner.outcome, winner.baseline) if isinstance(t, Timing)]
        row: Row = {
            "point": point.index,
            "name": point.name,
            "op": request.choices["op"],
            **options.model_dump(include={"seq_len", "batch", "heads", "head_dim", "block"}),
            **self._sizes_from_files(),
            **{group: request.choices[group] for group in ("mask", "backend", "plan", "tuning")},
            "device": point.device.kind,
            "device_model": point.device.model,
            "threads": threads if point.device.kind == "cpu" else None,
            "dtype": point.dtype_used,
            "baseline": options.baseline,
            "baseline_name": self.verdict.baseline_name or point.baseline_name,
            "sparse_baseline": not point.dense_fits,
            "status": str(failure.status if failure else Status.OK),
            "error": self._error(),
            "note": "; ".join(self._notes()) or None,
            **dict.fromkeys(FIGURES),
            **self._figures(),
            "noisy": self.verdict.is_noisy,
            "disturbed": self.verdict.disturbed,
            "timer": timings[0].timer if timings else None,
            "plan_used": winner.plan or None,
            "kernel_params": winner.params,
            "cached": self.cached,
            "run_id": None,
            "format_version": ROW_FORMAT,
        }
        for group, component in {"op": request.op, **request.masks}.items():
            fields = component.model_dump(mode="json", by_alias=True, exclude_unset=group == "op")
            row |= dict(flattened(fields, f"{group}."))
        row |= request.mask_choices
        return row | {key: value for key, value in request.swept.items() if key not in row}

    def _sizes_from_files(self) -> dict[str, int | None]:
        """Where files set the sizes, `seq_len` is their side if they are square, and else null."""
        request = self.point.request
        sizes: dict[str, int | None] = {}
        stack = "batch", "heads"
        sides = {size for axis, size in request.fitted.items() if axis not in stack}
        if sides and "seq_len" not in request.swept:
            if len(request.masks) == 1:  # It may broadcast along a side, which it then doesn't set.
                sides.update(*(mask.shape for mask in self.point.problem.masks.values()))
            sizes["seq_len"] = sides.pop() if len(sides) == 1 else None
        for axis in stack:
            if axis in request.fitted and axis not in request.swept:
                sizes[axis] = request.fitted[axis]
        return sizes

    def _error(self) -> str | None:
        """Why it lacks a time, or its baseline's."""
        winner = self.verdict.winner
        if failure := self.verdict.failure:
            return failure.message
        if isinstance(winner.outcome, Untimed):
            return f"it passed the check, but the device stayed busy: {winner.outcome.cause}"
        return winner.baseline.message if isinstance(winner.baseline, Failure) else None

    def _notes(self) -> Iterator[str]:
        request, winner = self.point.request, self.verdict.winner
        if threads := winner.fewer_threads:
            of_all = f"{threads} of {self.point.device.units} threads"
            yield f"the CPU was busy, so kernel and baseline were timed on {of_all}"
        elif self.verdict.disturbed and isinstance(winner.outcome, Timing):
            yield "the device was busy during the search, so a faster kernel may have lost"
        if self.point.problem.keeps_nothing:
            yield "nothing is kept by the mask, so there is no speedup"
        if request.fitted:
            sizes = " ".join(f"op.{axis}={size}" for axis, size in request.fitted.items())
            yield f"the mask sets {sizes}"
        problem, device, baseline = self.point.problem, self.point.device, self.point.baseline
        interprets = isinstance(request.backend, Triton | OwnFunction) and request.backend.interpret
        if interprets and device.kind == "cpu":
            yield "the times are those of Triton's interpreter, and say nothing about a GPU"
        if isinstance(baseline, Library) and (note := baseline.note(problem, device)):
            yield note
        if not self.point.dense_fits and (name := self.verdict.baseline_name):
            yield f"a dense matrix doesn't fit, so the speedup is over {name}"
        if isinstance(request.backend, Mkl) and "Intel" not in device.model:
            yield "MKL runs its AVX2 and AVX-512 code only on Intel's CPUs"
        if problem.by_entry:
            yield f"{'W' if 'weight' in problem.masks else 'O'} is stored by entry"
        if self.point.lacks_torch and not self.point.baseline:
            yield "torch is not installed, so the code's baseline is left out"
        if (params := self.verdict.stand_in) is not None:
            shown = ", ".join(f"{name}={value}" for name, value in params.items()) or "the kernel"
            yield f"there is no reference, so the outputs of {shown} stand in for one"
        if note := self.point.problem.op.note():
            yield note
        if isinstance(self.verdict.roofline, Failure):
            yield f"the device's roofline is not known ({self.verdict.roofline.message})"
        looks_inside = any(map(winner.plan_stats.get, ("reordered_parts", "skipped_work")))
        for group, source in request.masks.items():
            if not isinstance(source, Dense) and group in request.op.roles:
                mask = self.point.problem.masks[request.op.roles[group]]
                yield from filter(None, (leaf.remark(mask.block) for leaf in source.leaves()))
                if mask.block_density == 1 and not looks_inside:
                    yield (
                        f"{group} has no empty {mask.block[0]} x {mask.block[1]} block, "
                        "and this plan skips only whole blocks"
                    )

    def _figures(self) -> dict[str, float]:
        problem, winner = self.point.problem, self.verdict.winner
        kernel, baseline = winner.outcome, winner.baseline
        figures: dict[str, float] = {
            "sparsity": 1 - problem.density,
            "block_sparsity": 1 - problem.block_density,
            "skipped_work": 1 - problem.block_share,
            "trials": distinct(self.verdict.trials),
        }
        for name, value in winner.plan_stats.items():
            if name in (*PLAN_FIGURES, "skipped_work"):  # The cache turns counts into floats.
                figures[name] = int(value) if float(value).is_integer() else value
        if self.verdict.failure or isinstance(kernel, Failure):
            return figures
        figures["rel_error"] = kernel.rel_error
        figures |= {"generate_ms": winner.generate_ms, "prepare_ms": kernel.prepare_ms}
        if isinstance(kernel, Untimed):
            return figures
        time = kernel.median_us
        figures |= {
            "time_us": time,
            "time_ci_us": kernel.ci_us,
            "gbps": problem.op.bytes_moved(problem) / time / 1e3,
            "samples": len(kernel.samples_us),
        }
        if (flops := problem.op.flops(problem)) is not None:
            figures["tflops"] = flops / time / 1e6
        if isinstance(roofline := self.verdict.roofline, Roofline):
            least_us = roofline.least_us(flops or 0, problem.op.bytes_moved(problem))
            figures["roofline_share"] = least_us / time
            figures |= {"peak_tflops": roofline.tflops, "peak_gbps": roofline.gbps}
        if isinstance(baseline, Timing):
            figures |= {"baseline_time_us": baseline.median_us, "baseline_ci_us": baseline.ci_us}
        if isinstance(baseline, Timing) and not problem.keeps_nothing:
            speedup = baseline.median_us / time
            spread = math.hypot(kernel.ci_us / time, baseline.ci_us / baseline.median_us)
            figures |= {"speedup": speedup, "speedup_ci": speedup * spread}
            figures["time_saved"] = 1 - time / baseline.median_us
        return figures


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        elif key != "_target_":
            yield f"{prefix}{key}", value


def succeeded(rows: list[Row]) -> bool:
    statuses = {row["status"] for row in rows}
    return Status.OK in statuses and statuses <= {Status.OK, Status.UNSUPPORTED}
