"""Layernorm and softmax."""

from orchestrator.backends import simd
from orchestrator.backends.base import Params
from orchestrator.backends.rows import choose, is_resident, piece, shortlist, space, turns
from orchestrator.devices import Device
from orchestrator.ops.base import Problem

__all__ = ["choose", "shortlist", "space", "template", "unsupported"]


def unsupported(problem: Problem, device: Device) -> str | None:
    return None


def template(problem: Problem, device: Device, params: Params) -> tuple[str, dict[str, object]]:
    if device.kind == "cpu":
        return "rows.cpp", {"lanes": simd.vector_lanes(device)}
    threads = int(params["threads"])
    kept = turns(problem, threads) * piece(problem)
    # For other dimensions the profiler has kernels too, whose loads take up to 8 values.
    kept = -(-kept // 8) * 8 if is_resident(problem, threads) else 8
    return "rows.gpu", {"kept": kept}
