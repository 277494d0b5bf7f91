"""Chooses the device model that a point runs on, and the nodes that build for it.

A choice depends on the nodes' hardware and not on their order, so keys stay put.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from orchestrator.engine.nodes import PROCESSOR, Node
from orchestrator.engine.point import Options
from orchestrator.util.devices import Device, absent
from orchestrator.util.errors import UsageError

Warn = Callable[[str], None]
Toolset = tuple[str | None, ...]


def choose_device(options: Options, nodes: list[Node], warn: Warn) -> Device:
    if options.device == "rocm":  # It is only built for, so no node need have one.
        versions = min((node.machine.cpu.versions for node in nodes), key=repr)
        return absent(options.rocm_arch, versions)
    machines = [node.machine for node in nodes if options.device != "cpu"]
    gpus = [gpu for machine in machines if not machine.missing for gpu in machine.gpus.values()]
    cpus = [node.machine.cpu for node in nodes if node.cpus and options.device != "cuda"]
    bare = next((machine for machine in machines if machine.gpus and machine.missing), None)
    lacks = bare and f"kernelsweep's gpu extra (not installed: {', '.join(bare.missing)})"
    if options.device == "cuda" and not gpus:
        reason = f"the GPU needs {lacks}" if bare else "no NVIDIA GPU was found; use device=cpu"
        if not bare and nodes[0].id:  # Only a cluster's nodes have ids by now.
            reason += ", or cluster.min_gpus=1 if an autoscaler can start one"
        raise UsageError(f"device=cuda: {reason}")
    if not any(node.cpus for node in nodes):
        raise UsageError("the Ray cluster has no node with a CPU")
    if wanted := options.device_model:
        model = _named(str(wanted), {device.model for device in (*gpus, *cpus)})
        gpus, cpus = ([d for d in devices if d.model == model] for devices in (gpus, cpus))
    if gpus:
        if bare:
            warn(f"the GPUs of {bare.host} stay unused: they need {lacks}")
        model = min(gpu.model for gpu in gpus)
        return _alone(_commonest(gpu for gpu in gpus if gpu.model == model), gpus, warn)
    if bare and not wanted:
        warn(f"running on the CPU, because the GPU needs {lacks}")
    fitting = (node for node in nodes if node.machine.cpu in cpus)
    node = max(fitting, key=lambda node: (node.cpus, repr(node.machine.cpu)))
    threads = options.measure.threads or min(node.machine.cpu.units, node.cpus)
    if threads > node.cpus:
        raise UsageError(f"measure.threads={threads}: the largest node has {node.cpus} CPUs")
    return dataclasses.replace(_alone(node.machine.cpu, cpus, warn), units=threads)


def most_memory(device: Device, nodes: list[Node]) -> int | None:
    sizes = (node.machine.memory.get(device.model, 0) for node in nodes if node.count(device))
    return max(sizes, default=0) or None


def toolset(node: Node, tools: Iterable[str]) -> Toolset:
    return tuple(node.machine.tools.get(name) for name in (PROCESSOR, *tools))


def choose_toolset(device: Device, tools: Collection[str], nodes: Iterable[Node]) -> Toolset:
    """Only nodes with this one build for the device, because a build's key names its compilers."""
    groups: dict[Toolset, list[Node]] = {}
    for node in nodes:
        groups.setdefault(toolset(node, tools), []).append(node)
    homes = {found[0] for found, own in groups.items() if any(n.count(device) for n in own)}

    def merit(found: Toolset) -> tuple[object, ...]:
        named = zip(tools, found[1:], strict=True)
        cpus = sum(node.cpus for node in groups[found])
        return (
            cpus > 0,
            found[0] in homes,
            "absent" not in found,
            all(device.versions.get(name, version) == version for name, version in named),
            any(node.count(device) for node in groups[found]),
            cpus,
            repr(found),
        )

    return max(groups, key=merit, default=())


def _named(wanted: str, models: set[str]) -> str:
    found = {model for model in models if wanted.lower() in model.lower()}
    found = {model for model in found if wanted.lower() == model.lower()} or found
    if len(found) != 1:
        which = "it could be" if found else "no node has that; there is"
        raise UsageError(f"device_model={wanted}: {which} {', or '.join(sorted(found or models))}")
    return found.pop()


def _commonest(devices: Iterable[Device]) -> Device:
    counts = Counter(devices)
    return min(counts, key=lambda device: (-counts[device], repr(device)))


def _alone(chosen: Device, devices: list[Device], warn: Warn) -> Device:
    """Says which of the devices the choice leaves idle."""
    if others := sorted({device.model for device in devices} - {chosen.model}):
        warn(f"using {chosen.model} and not {', '.join(others)}: device_model chooses")
    for device in devices:
        if device.model == chosen.model and device.versions != chosen.versions:
            theirs = (f"{k} {v}" for k, v in device.versions.items() if chosen.versions.get(k) != v)
            warn(f"not timing on the {device.model} with {', '.join(theirs)}, unlike the others")
    return chosen
