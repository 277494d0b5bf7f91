"""A node of the cluster, and how it describes itself."""

import dataclasses
import platform
from dataclasses import dataclass

from orchestrator.backends.template import compilers
from orchestrator.util import devices
from orchestrator.util.devices import Device, Machine
from orchestrator.util.errors import UsageError
from orchestrator.util.keys import PACKAGE, code_digest

_BUILD_PACKAGES = ("apache-tvm", "apache-tvm-ffi", "nvidia-cuda-nvrtc", "triton")
PROCESSOR = "processor"  # Every build may hold code for the host, so this is a tool of all.


@dataclass(frozen=True)
class Node:
    """A machine that takes jobs."""

    id: str
    cpus: int  # Those that the sweep may use.
    machine: Machine  # With only the GPUs that the sweep may use.

    def count(self, device: Device) -> int:
        """How many such devices it can time on."""
        if device.kind == "cuda":
            return 0 if self.machine.missing else list(self.machine.gpus.values()).count(device)
        alike = dataclasses.replace(self.machine.cpu, units=device.units) == device
        return int(alike and 0 < device.units <= self.cpus)


def only_node(machine: Machine, cpus: int | None) -> Node:
    """This machine, with the CPUs that `cluster.cpus` leaves it."""
    if cpus and cpus > machine.cpus:
        raise UsageError(f"cluster.cpus={cpus}: this machine gives us {machine.cpus}")
    return Node("", cpus or machine.cpus, machine)


def own_code() -> str:
    return code_digest([PACKAGE])


def describe() -> tuple[str, Machine]:
    tools = {name: devices.version(name) for name in _BUILD_PACKAGES}
    tools |= {f"{kind} compiler": compilers.version(v) for kind, v in compilers.LANGUAGES.items()}
    tools[PROCESSOR] = platform.machine()
    return own_code(), dataclasses.replace(devices.probe(), tools=tools)


def given_gpu() -> tuple[str, Device] | None:
    """The UUID and the model of the GPU that this process has been given."""
    return next(((uuid, gpu) for uuid, (gpu, _) in devices.visible_gpus().items()), None)
