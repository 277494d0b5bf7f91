"""Chooses the device model that a point runs on."""

import dataclasses
from collections.abc import Callable

from orchestrator.cluster.cluster import Node
from orchestrator.devices import Device, absent
from orchestrator.errors import UsageError
from orchestrator.point import Options


def choose_device(options: Options, nodes: list[Node], warn: Callable[[str], None]) -> Device:
    """The choice depends on the nodes' hardware and not on their order, so keys stay put."""
    if options.device == "rocm":  # It is only built for, so no node need have one.
        versions = min((node.machine.cpu.versions for node in nodes), key=repr)
        return absent(options.rocm_arch, versions)
    if options.device != "cpu":
        with_gpus = [node.machine for node in nodes if node.gpus and node.machine.gpus]
        if gpus := [gpu for m in with_gpus if not m.missing for gpu in m.gpus.values()]:
            return min(gpus, key=repr)
        if with_gpus:
            lacks = ", ".join(with_gpus[0].missing)
            reason = f"the GPU needs kernelsweep's gpu extra (not installed: {lacks})"
        else:
            reason = "no NVIDIA GPU was found; use device=cpu"
        if options.device == "cuda":
            raise UsageError(f"device=cuda: {reason}")
        if with_gpus:
            warn(f"running on the CPU, because {reason}")
    node = max(nodes, key=lambda node: (node.cpus, repr(node.machine.cpu)))
    threads = options.measure.threads or min(node.machine.cpu.units, node.cpus)
    if threads > node.cpus:
        raise UsageError(f"measure.threads={threads}: the largest node has {node.cpus} CPUs")
    return dataclasses.replace(node.machine.cpu, units=threads)
