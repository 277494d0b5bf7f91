"""The memory that this process may use. A container or a Slurm job has less than its host."""

import contextlib
import functools
from pathlib import Path

import psutil

_ROOT = Path("/sys/fs/cgroup")


# The files of the limit and of the usage, and the line of memory.stat for what can be reclaimed.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_V2 = ("memory.max", "memory.current", "inactive_file")


def total() -> int:
    return min([int(psutil.virtual_memory().total), *(limit for _, _, limit in _limits())])


def available() -> int:
    free = int(psutil.virtual_memory().available)
    for folder, (_, usage, reclaimable), limit in _limits():
        with contextlib.suppress(OSError, ValueError, KeyError):
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            used = int((folder / usage).read_text()) - int(stat[reclaimable])
            free = min(free, limit - used)
    return max(0, free)


@functools.cache
def _limits() -> list[tuple[Path, tuple[str, ...], int]]:
    """Of our control group and of those above it."""
    found = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            own, files = Path(path.lstrip("/")), _V1 if controllers else _V2
            for folder in (_ROOT / controllers / group for group in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                    found.append((folder, files, int((folder / files[0]).read_text())))
    return [entry for entry in found if entry[2] < psutil.virtual_memory().total]
