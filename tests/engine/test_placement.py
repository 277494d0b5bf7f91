import dataclasses
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.engine.nodes import Node
from orchestrator.engine.placement import choose_device, choose_toolset, most_memory, toolset
from orchestrator.util.devices import Device, Machine
from orchestrator.util.errors import UsageError

GPU = Device("cuda", "NVIDIA A100 40GB", "sm_80", 108, {"driver": "2", "triton": "3"})
OLD = dataclasses.replace(GPU, versions={"driver": "1", "triton": "3"})
BIG = dataclasses.replace(GPU, model="NVIDIA A100 80GB")


def node(cpus, cores, *gpus, missing=(), memory=1, **tools):
    cpu = Device("cpu", f"{cores} cores", "x86-64-v3", cores, {})
    found = {f"GPU-{i}": gpu for i, gpu in enumerate(gpus)}
    sizes = {device.model: memory for device in (cpu, *gpus)}
    return Node("id", cpus, Machine("host", cpus, cpu, found, missing, sizes, tools))


def choose(device, *nodes, model=None, threads=None, warn=lambda message: None):
    measure = SimpleNamespace(threads=threads)
    options = SimpleNamespace(device=device, device_model=model, measure=measure)
    return choose_device(options, list(nodes), warn)


def test_auto_takes_a_gpu_wherever_it_is():
    plain, rich = node(8, 4), node(2, 2, GPU, GPU)
    assert choose("auto", plain, rich, warn=pytest.fail) == GPU
    assert (plain.count(GPU), rich.count(GPU)) == (0, 2)


def test_a_cpu_point_goes_to_one_model_with_a_thread_for_each_core():
    small, large = node(2, 2, GPU), node(16, 8)
    device = choose("cpu", small, large)
    assert (device.units, small.count(device), large.count(device)) == (8, 0, 1)
    assert large.count(choose("cpu", large, threads=16))
    assert choose("cpu", node(3, 8)).units == 3
    assert choose("auto", small, large, model="2 CORES") == small.machine.cpu


def test_a_gpu_without_its_packages_is_never_passed_over_in_silence():
    bare, warnings = node(2, 2, GPU, missing=("torch",)), []
    assert choose("auto", bare, warn=warnings.append).kind == "cpu"
    assert "gpu extra (not installed: torch)" in warnings[0]
    with pytest.raises(UsageError, match="gpu extra"):
        choose("cuda", bare)


@given(st.permutations([node(2, 2, OLD), node(4, 2, GPU, GPU), node(8, 4, BIG, memory=5)]))
def test_a_mixed_cluster_gives_one_model_whatever_its_order(nodes):
    warnings = []
    assert choose("auto", *nodes, warn=warnings.append) == GPU
    assert "and not NVIDIA A100 80GB" in warnings[0]
    assert "with driver 1" in warnings[1]
    assert (choose("cuda", *nodes, model=80), most_memory(BIG, nodes)) == (BIG, 5)
    for model, words in (("a100", "it could be"), ("H100", "no node has that; there is NVIDIA")):
        with pytest.raises(UsageError, match=words):
            choose("cuda", *nodes, model=model)


def test_only_nodes_with_the_devices_compilers_build_for_it():
    home = node(2, 2, GPU, processor="x86", triton="3", nvcc="absent")
    alike = node(4, 2, processor="x86", triton="3", nvcc="13")
    others = node(64, 8, processor="x86", triton="4", nvcc="absent"), node(64, 8, processor="arm")
    for tools, builders in ((("triton",), [home, alike]), (("nvcc",), [alike])):
        nodes = [home, alike, *others]
        chosen = choose_toolset(GPU, tools, nodes)
        assert [n for n in nodes if toolset(n, tools) == chosen] == builders
