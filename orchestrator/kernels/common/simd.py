"""A CPU's vectors, and the register tiles that they allow in any back end."""

from orchestrator.kernels.common.space import Choice, Params, Space
from orchestrator.util.devices import Device

_LANES = {"x86-64-v4": 16, "x86-64-v3": 8}  # float32 lanes; SSE and NEON have 4.
_THIRTY_TWO_REGISTERS = {"x86-64-v4", "aarch64"}


def vector_lanes(device: Device) -> int:
    return _LANES.get(device.arch, 4)


def registers(device: Device) -> int:
    return 32 if device.arch in _THIRTY_TWO_REGISTERS else 16


def allows_tile(device: Device, config: Choice) -> bool:
    """Whether the register tile has at least four vectors, and leaves four registers free."""
    return 4 <= config["reg_rows"] * config["reg_strips"] <= registers(device) - 4


def space(device: Device) -> Space:
    axes = {"reg_rows": (1, 2, 3, 4, 6, 8, 12, 16), "reg_strips": (1, 2, 3, 4, 6)}
    return Space(axes, lambda config: allows_tile(device, config))


def shortlist(device: Device) -> list[Params]:
    shapes = [(4, 2), (4, 3), (8, 1)]
    if registers(device) == 32:
        shapes = [(8, 2), (8, 3), (4, 4), (16, 1)]
    return [{"reg_rows": rows, "reg_strips": strips} for rows, strips in shapes]
