"""Where a sweep's time went. docs/results.md describes the record."""

import os
import resource
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT = 1
_STAGES = ("planning", "cluster_start", "generate", "compile", "measure", "recording")
_MOMENTS = "first_build_s", "first_result_s", "last_result_s"


@dataclass
class DeviceTime:
    """How long one device was busy, and how long work was ready for it."""

    host: str
    model: str
    jobs: int = 0
    busy_s: float = 0.0  # Inside the harness, by the device's own process.
    starting_s: float = 0.0  # The part of `starved_s` in which its process wasn't up yet.
    _wanted_s: float = 0.0
    _since: float | None = None
    _is_up: bool = False
    _taken: float = field(default_factory=time.monotonic)

    def want(self, wanted: bool, is_up: bool = False) -> None:
        """Whether it has work from now on, or there is work ready that it could take."""
        now = time.monotonic()
        if self._since is not None:
            self._wanted_s += now - self._since
            self.starting_s += 0 if self._is_up else now - self._since
        self._since, self._is_up = now if wanted else None, is_up

    @property
    def busy_share(self) -> float:
        """Of the time since the sweep took it."""
        return self.busy_s and min(1.0, self.busy_s / (time.monotonic() - self._taken))

    @property
    def starved_s(self) -> float:
        return max(0.0, self._wanted_s - self.busy_s)


class SweepProfile:
    """The seconds of each stage and of each device, for timesheet.json."""

    def __init__(self, whole_process: bool) -> None:
        """Times count from the start of the process, or else from now."""
        self._boot_s, self._cpu_s = time.clock_gettime(time.CLOCK_BOOTTIME), time.process_time()
        if whole_process:  # Its start is known in ticks since the boot.
            fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
            self._boot_s, self._cpu_s = int(fields[19]) / os.sysconf("SC_CLK_TCK"), 0.0
        self._seconds = dict.fromkeys(_STAGES, 0.0)
        self.events: Counter[str] = Counter()
        self.devices: list[DeviceTime] = []
        self._moments: dict[str, float | None] = dict.fromkeys(_MOMENTS)

    @property
    def elapsed(self) -> float:
        """Since the command began."""
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self._boot_s

    def add(self, stage: str, seconds: float) -> None:
        self._seconds[stage] += seconds
        if stage == "compile" and not self._moments["first_build_s"]:
            self._moments["first_build_s"] = self.elapsed

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.add(stage, time.monotonic() - started)

    def result(self) -> None:
        self._moments["last_result_s"] = now = self.elapsed
        self._moments["first_result_s"] = self._moments["first_result_s"] or now

    def record(self) -> dict[str, Any]:
        wall = self.elapsed
        devices = [
            {"host": d.host, "model": d.model, "jobs": d.jobs, "busy_s": d.busy_s}
            | {"idle_with_work_s": d.starved_s, "idle_s": max(0.0, wall - d.busy_s - d.starved_s)}
            | {"starting_s": d.starting_s}
            for d in self.devices
        ]
        return {
            "format_version": FORMAT,
            "wall_s": wall,
            **self._moments,
            **{f"{stage}_s": seconds for stage, seconds in self._seconds.items()},
            "driver_cpu_s": time.process_time() - self._cpu_s,
            "driver_peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
            **{name: self.events[name] for name in ("jobs", "jobs_moved")},
            "devices": devices,
        }
