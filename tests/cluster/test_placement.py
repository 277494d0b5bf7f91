from types import SimpleNamespace

import pytest

from orchestrator.cluster.cluster import Node
from orchestrator.cluster.placement import choose_device
from orchestrator.devices import Device, Machine
from orchestrator.errors import UsageError

GPU = Device("cuda", "a GPU", "sm_90", 132, {})


def node(cpus, cores, gpus=0, missing=()):
    cpu = Device("cpu", f"{cores} cores", "x86-64-v3", cores, {})
    found = {f"GPU-{i}": GPU for i in range(gpus)}
    return Node("id", cpus, gpus, Machine("host", cpus, cpu, found, missing))


def choose(device, *nodes, threads=None, warn=pytest.fail):
    options = SimpleNamespace(device=device, measure=SimpleNamespace(threads=threads))
    return choose_device(options, list(nodes), warn)


def test_auto_takes_a_gpu_wherever_it_is():
    plain, rich = node(8, 4), node(2, 2, gpus=2)
    assert choose("auto", plain, rich) == GPU
    assert (plain.offers(GPU), rich.offers(GPU)) == (False, True)


def test_a_cpu_point_goes_to_one_model_with_a_thread_for_each_core():
    small, large = node(2, 2, gpus=1), node(16, 8)
    device = choose("cpu", small, large)
    assert device == choose("cpu", large, small)
    assert (device.units, small.offers(device), large.offers(device)) == (8, False, True)
    assert large.offers(choose("cpu", large, threads=16))
    assert choose("cpu", node(3, 8)).units == 3


def test_a_gpu_without_its_packages_is_never_passed_over_in_silence():
    bare, warnings = node(2, 2, gpus=1, missing=("torch",)), []
    assert choose("auto", bare, warn=warnings.append).kind == "cpu"
    assert "gpu extra (not installed: torch)" in warnings[0]
    with pytest.raises(UsageError, match="gpu extra"):
        choose("cuda", bare)
