"""`kernelsweep cache`: shows the cache, and prunes it."""

import argparse
import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from orchestrator.cli import parsed
from orchestrator.store.store import FOLDER, KINDS, Store
from orchestrator.tracking.outbox import waiting_results
from orchestrator.util.errors import UsageError
from orchestrator.util.units import seconds, size

_DRAFT_AGE_S = 3600  # A younger draft may be a running sweep's.


@dataclass(frozen=True)
class _Entry:
    path: Path
    kind: str
    size: int
    used: float


def main(arguments: list[str]) -> None:
    options = parsed(_parser(), arguments)
    workdir = Path(options.workdir).expanduser().absolute()
    if not workdir.is_dir():
        raise UsageError(f"workdir {workdir} is not a folder")
    store = Store(workdir / FOLDER, lambda message: None)
    limits = {options.older_than, options.max_size} - {None}
    if options.action == "prune":
        _prune(store, options)
    elif limits or options.failures or options.all or options.dry_run:
        raise UsageError("that option belongs to `kernelsweep cache prune`")
    _show(store, workdir, KINDS if options.action == "prune" else options.kind or KINDS)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kernelsweep cache", description=__doc__)
    add = parser.add_argument
    add("action", nargs="?", choices=["show", "prune"], default="show")
    add("--kind", action="append", choices=KINDS, help="look at this kind only")
    add("--older-than", type=_checked(seconds), metavar="AGE", help="unused for, as in 30d or 12h")
    add("--max-size", type=_checked(size), metavar="SIZE", help="keep the last used, as in 2G")
    add("--failures", action="store_true", help="stored failures")
    add("--all", action="store_true", help="everything")
    add("--dry-run", action="store_true", help="only say what would go")
    return parser


def _checked(read: Callable[[str], float]) -> Callable[[str], float]:
    def checked(text: str) -> float:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text}: {error}") from error

    return checked


def _entries(store: Store, kinds: tuple[str, ...], pattern: str = "*.zip") -> Iterator[_Entry]:
    for kind in kinds:
        for path in (store.root / kind).glob(f"*/{pattern}"):
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                yield _Entry(path, kind, stat.st_size, max(stat.st_atime, stat.st_mtime))


def _show(store: Store, workdir: Path, kinds: tuple[str, ...]) -> None:
    by_kind: dict[str, list[_Entry]] = defaultdict(list)
    for entry in _entries(store, kinds):
        by_kind[entry.kind].append(entry)
    print(f"{store.root}{'' if by_kind else ' is empty'}")
    if by_kind:
        by_kind["all"] = [entry for entries in by_kind.values() for entry in entries]
        print(f"{'kind':<14}{'entries':>10}{'size':>12}   least and most recently used")
    for kind, entries in by_kind.items():
        ends = (end(entry.used for entry in entries) for end in (min, max))
        dates = "  ".join(f"{datetime.fromtimestamp(end):%Y-%m-%d %H:%M}" for end in ends)
        print(f"{kind:<14}{len(entries):>10,}{_size(entries):>12}   {dates}")
    if waiting := waiting_results(workdir):
        print(f"{waiting:,} results wait for MLflow. Pruning leaves them.")


def _prune(store: Store, options: argparse.Namespace) -> None:
    """Damaged entries and abandoned drafts always go."""
    kinds, now = options.kind or KINDS, time.time()
    gone = [e for e in _entries(store, kinds, ".*.tmp") if now - e.used > _DRAFT_AGE_S]
    room = float("inf") if options.max_size is None else options.max_size
    age = float("inf") if options.older_than is None else options.older_than
    for entry in sorted(_entries(store, kinds), key=lambda entry: -entry.used):
        state = "old" if options.all or now - entry.used > age else None
        state = state or store.state(entry.kind, entry.path.stem)
        stays = state == "good" or (state == "failure" and not options.failures)
        room -= entry.size if stays else 0
        if not stays or room < 0:
            gone.append(entry)
    for entry in () if options.dry_run else gone:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(entry.path)
    print(f"{'Would remove' if options.dry_run else 'Removed'} {len(gone):,} ({_size(gone)}).")


def _size(entries: list[_Entry]) -> str:
    total = sum(entry.size for entry in entries)
    unit, name = next(u for u in ((2**30, "GiB"), (2**20, "MiB"), (0, "KiB")) if total >= u[0])
    return f"{total / (unit or 2**10):.1f} {name}"
