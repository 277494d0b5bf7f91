"""Chooses the template of layernorm and softmax, and its values."""

from orchestrator.kernels.common import simd
from orchestrator.kernels.common.space import Params
from orchestrator.kernels.norm.schedule import choose, is_resident, piece, shortlist, space, turns
from orchestrator.ops.base import Problem
from orchestrator.util.devices import Device

__all__ = ["choose", "shortlist", "space", "template"]


def template(problem: Problem, device: Device, params: Params) -> tuple[str, dict[str, object]]:
    if device.kind == "cpu":
        return "rows.cpp", {"lanes": simd.vector_lanes(device)}
    threads = int(params["threads"])
    kept = turns(problem, threads) * piece(problem)
    # For other dimensions the profiler has kernels too, whose loads take up to 8 values.
    kept = -(-kept // 8) * 8 if is_resident(problem, threads) else 8
    return "rows.gpu", {"kept": kept}
