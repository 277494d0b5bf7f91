"""What differs between the runs of two points, beside their times."""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from orchestrator.engine.result import Row
from orchestrator.report.compare.matching import Pair
from orchestrator.report.curves import text_of
from orchestrator.tracking import records
from orchestrator.tracking.contents import source_key, sources_of
from orchestrator.tracking.reader import Reader, open_reader
from orchestrator.tracking.sweeps import Sweep
from orchestrator.util.errors import UsageError

if TYPE_CHECKING:
    from orchestrator.tracking.reader import Run

# These are in the rows, so they are known without MLflow.
_OF_ROWS = "backend plan tuning dtype device device_model threads baseline timer plan_used sparsity"
_OF_ROWS += " baseline_name"
_TAGS = "version.", "device.", "host", "git.dirty", "mlflow.source.git.commit"
_MOST_DIFFS = 40


@dataclass
class Differences:
    """The settings, versions and sources in which two sweeps differ."""

    # A key with its two values, and the points that have them.
    values: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    # By the pair's place: whether its kernels' sources differ, where that is known.
    changed: dict[int, bool] = field(default_factory=dict)
    diffs: dict[int, str] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)


class _Runs:
    """A sweep's child runs, as far as its MLflow can be read."""

    def __init__(self, sweep: Sweep, reader: Reader | None) -> None:
        self._reader, self._runs = reader, dict[str, "Run"]()
        first = next((row["run_id"] for row in sweep.rows if row["run_id"]), "")
        if reader and (child := reader.point(first)):
            parent = reader.run(child.data.tags.get(records.PARENT, ""))
            self._runs = {run.info.run_id: run for run in reader.children(parent)} if parent else {}

    def __bool__(self) -> bool:
        return bool(self._runs)

    def facts(self, row: Row) -> dict[str, str]:
        facts = {key: text_of(row[key]) for key in _OF_ROWS.split() if row.get(key) is not None}
        facts |= {f"kernel.{k}": text_of(v) for k, v in (row.get("kernel_params") or {}).items()}
        if run := self._runs.get(row["run_id"]):
            tags = {k: v for k, v in run.data.tags.items() if k.startswith(_TAGS)}
            facts = run.data.params | tags | facts
        return facts

    def source_key(self, row: Row) -> str | None:
        """Not every stored run of format 1 has the tag."""
        if not (run := self._runs.get(row["run_id"])):
            return None
        return run.data.tags.get(records.SOURCE) or source_key(self.sources(row))

    def sources(self, row: Row) -> dict[str, bytes]:
        assert self._reader
        return sources_of(self._reader.files(self._runs[row["run_id"]], "kernel"))


def differences(a: Sweep, b: Sweep, pairs: Sequence[Pair], order: Sequence[int]) -> Differences:
    """The first pairs of `order` get diffs."""
    found = Differences()
    with ExitStack() as stack:
        left, right = (_opened(sweep, name, stack, found) for name, sweep in (("A", a), ("B", b)))
        for place in order:
            one, other = pairs[place].a, pairs[place].b
            if not (one and other):
                continue
            before, after = left.facts(one), right.facts(other)
            # A kernel's own parameters mean nothing to another back end, and so on.
            for key in (key for key in before if before[key] != after.get(key, before[key])):
                found.values[key, before[key], after[key]] += 1
            if (key_a := left.source_key(one)) and (key_b := right.source_key(other)):
                found.changed[place] = key_a != key_b
                if key_a != key_b and len(found.diffs) < _MOST_DIFFS:
                    found.diffs[place] = "".join(_diff(left.sources(one), right.sources(other)))
    return found


def _opened(sweep: Sweep, name: str, stack: ExitStack, found: Differences) -> _Runs:
    try:
        with ExitStack() as attempt:
            runs = _Runs(sweep, attempt.enter_context(open_reader(sweep.workdir)))
            stack.enter_context(attempt.pop_all())
    except UsageError:
        runs = _Runs(sweep, None)
    if not runs:
        found.caveats.append(
            f"{name}'s runs are not in MLflow, so its versions and sources are unknown"
        )
    if not sweep.is_whole:
        found.caveats.append(f"{name} has not finished")
    return runs


def _diff(before: dict[str, bytes], after: dict[str, bytes]) -> Iterator[str]:
    for name in sorted(before.keys() | after.keys()):
        old, new = (
            files.get(name, b"").decode(errors="replace").splitlines() for files in (before, after)
        )
        for line in difflib.unified_diff(old, new, f"A/{name}", f"B/{name}", lineterm=""):
            yield f"{line}\n"
