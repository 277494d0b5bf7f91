"""Why a device can't run a type, in the same words for every back end."""

from orchestrator.ops.base import Problem
from orchestrator.util.devices import Device


def not_on_a_cpu(problem: Problem, device: Device) -> str | None:
    if device.kind == "cpu" and problem.dtype != "float32":
        return f"on a CPU, {problem.op.name} runs in float32 only, not {problem.dtype}"
    return None


def no_bfloat16(device: Device) -> str | None:
    if device.kind == "cpu" or (device.kind == "cuda" and device.capability < 80):
        return f"bfloat16 needs sm_80 or later, and this is {device.arch}"
    return None
