"""Stands in for devices in every process that imports this. Ray and all else stay real.

SIMULATED_GPUS lists the models of the node's GPUs, and may be empty. A measurement then runs the
check and sleeps for its kernel's `device_ms`. Its result has the timer `simulated`. A measurement
on more threads than SIMULATED_FREE_THREADS is disturbed.
"""

import dataclasses
import importlib.machinery
import os
import sys
import time
from collections.abc import Sequence
from typing import Any


def _patch_devices(module: Any) -> None:
    models = [model for model in os.environ["SIMULATED_GPUS"].split(",") if model]
    real_probe = module.probe

    def visible_gpus() -> dict[str, Any]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        # The nodes that an autoscaler starts here share their locks, so their GPUs need own names.
        gpu = f"GPU-{os.environ.get('RAY_CLOUD_INSTANCE_ID', '')}"
        return {
            f"{gpu}{n}": (module.Device("cuda", f"simulated {model}", "sm_90", 132, {}), 2**30)
            for n, model in enumerate(models)
            if visible is None or f"{gpu}{n}" in visible.split(",")
        }

    def probe(gpus: bool = True) -> Any:
        return dataclasses.replace(real_probe(gpus), missing=())

    probe.__module__, probe.__qualname__ = module.__name__, "probe"  # It is pickled by name.
    module.visible_gpus, module.probe = visible_gpus, probe


def _patch_harness(module: Any) -> None:
    import numpy as np

    from orchestrator.measure.bench import Sample
    from orchestrator.measure.cpu import CpuBench

    class Simulated(CpuBench):
        timer = "simulated"

        def __init__(self, device: Any, settings: Any) -> None:
            self._random, self._rounds = np.random.default_rng(0), settings.min_samples
            self._is_busy = device.units > float(os.environ.get("SIMULATED_FREE_THREADS", "inf"))

        def warm_up(self, calls: Sequence[Any]) -> None:
            pass

        def rounds(self, calls: Sequence[Any]) -> list[list[Sample]]:
            if self._is_busy:
                time.sleep(0.1)
                return [[Sample(0, "the CPU is simulated as busy")] * len(calls)]
            if not hasattr(calls[0], "occupy"):  # The roofline's.
                return [[Sample(1e3)]] * self._rounds
            calls[0].occupy()
            return [[Sample(call.time_us) for call in calls]] * self._rounds

    def preload(*_: object) -> None:
        pass

    preload.__module__, preload.__qualname__ = module.__name__, "preload"
    module.open_bench, module.preload = Simulated, preload


class _Finder:
    """Patches a module as it is imported, because most of Ray's processes never need it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        patches = {
            "orchestrator.util.devices": _patch_devices,
            "orchestrator.measure.harness": _patch_harness,
        }
        if name not in patches:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            run(module)
            patches[name](module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Finder())
