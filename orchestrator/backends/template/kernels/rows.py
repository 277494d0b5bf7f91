"""Layernorm and softmax."""

from orchestrator.backends import row_threads, simd
from orchestrator.backends.base import Params, Space
from orchestrator.devices import Device
from orchestrator.ops.base import Problem


def unsupported(problem: Problem, device: Device) -> str | None:
    return None


def space(problem: Problem, device: Device) -> Space:
    return simd.ROW_SPACE if device.kind == "cpu" else row_threads.space(problem)


def shortlist(problem: Problem, device: Device) -> list[Params]:
    return list(simd.ROW_SPACE) if device.kind == "cpu" else row_threads.shortlist(problem)


def choose(problem: Problem, device: Device, given: Params) -> Params:
    if device.kind == "cpu":
        return simd.ROW_CHOICE | given
    return row_threads.choose(problem, device, given)


def template(problem: Problem, device: Device, params: Params) -> tuple[str, dict[str, object]]:
    if device.kind == "cpu":
        return "rows.cpp", {"lanes": simd.vector_lanes(device)}
    threads = int(params["threads"])
    kept = row_threads.turns(problem, threads) * row_threads.piece(problem)
    # For other dimensions the profiler has kernels too, whose loads take up to 8 values.
    kept = -(-kept // 8) * 8 if row_threads.is_resident(problem, threads) else 8
    return "rows.gpu", {"kept": kept}
