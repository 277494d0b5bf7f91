"""From when on `cache=refresh` and `cache=retry` trust the cache.

The moment is a file's, so it is on the same clock as the entries. The file stays until the sweep
has ended, which lets the same command go on after an interrupt and not start over.
"""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

CacheMode = Literal["use", "refresh", "retry"]


@dataclass(frozen=True)
class Epoch:
    """Entries that are older than `since_ns` may be measured again."""

    mode: CacheMode = "use"
    since_ns: int = 0

    def doubts(self, written_ns: int, poor: bool) -> bool:
        """A `poor` entry is a failure or a noisy time."""
        return written_ns < self.since_ns and (poor or self.mode == "refresh")


def begin(root: Path, sweep: str, mode: CacheMode, dry: bool) -> Epoch:
    if mode == "use":
        return Epoch()
    mark = _mark(root, sweep, mode)
    with contextlib.suppress(OSError):
        if not dry and not mark.exists():
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        return Epoch(mode, mark.stat().st_mtime_ns)
    return Epoch(mode, time.time_ns())


def end(root: Path, sweep: str) -> None:
    for mode in ("refresh", "retry"):
        with contextlib.suppress(OSError):
            _mark(root, sweep, mode).unlink()


def _mark(root: Path, sweep: str, mode: str) -> Path:
    return root / "epochs" / f"{sweep}.{mode}"
