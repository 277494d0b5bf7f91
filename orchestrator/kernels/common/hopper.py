"""What the kernels for Hopper need to know of it."""

from orchestrator.util.devices import Device

REGISTERS = 2**16
SHARED_BYTES = 228 * 1024  # Each thread block takes 1 KiB more than it asks for.


def multiplies(device: Device, dtype: str) -> bool:
    """Whether wgmma takes this type here."""
    return device.arch == "sm_90" and dtype in ("float16", "bfloat16")


def target(arch: str, *sources: str) -> str:
    """Instructions that later GPUs have dropped need a target of their own."""
    is_own = any(name in text for text in sources for name in ("wgmma.", "setmaxnreg."))
    return "sm_90a" if arch == "sm_90" and is_own else arch
