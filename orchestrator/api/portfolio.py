"""`orchestrator.portfolio`: a few configurations for all sizes, and the callable that picks one."""

import dataclasses
import functools
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from orchestrator.api.call import overrides_of
from orchestrator.api.size_sweep import SizeSweep, stored_sweep
from orchestrator.api.sweeping import one_kernel, size_key
from orchestrator.api.tuning_result import Tuning
from orchestrator.engine.result import Row
from orchestrator.kernels.common.space import Params
from orchestrator.ops.user import UserOp
from orchestrator.report.curves import axes_of, is_number
from orchestrator.runtime.kernel import Kernel
from orchestrator.runtime.own_arguments import by_name
from orchestrator.runtime.package import package_in
from orchestrator.search.listed import Listed
from orchestrator.search.portfolio import TimeTable
from orchestrator.util.errors import UsageError, as_value_error

if TYPE_CHECKING:
    import pandas as pd

_MOST_TRIED = 8
# The kernel for a call's size is checked as always, and its time is not used.
_BRIEF = {"measure.min_time": 0, "measure.max_time": 0.01, "measure.precision": 0.5}
_OF_THE_SWEEP = re.compile(r"[+~]*(tuning|cluster|cache|workdir|sweep|hydra)\b")


def portfolio(
    sweep: "Tuning | str | os.PathLike[str]" = "latest",
    within: float = 0.05,
    *,
    sizes: Callable[..., Mapping[str, Any]] | None = None,
    workdir: "str | os.PathLike[str]" = ".",
) -> "Portfolio":
    """The fewest configurations of which one is `within` this share of the best at every size.

    `sweep` is what `tune` has returned, or names a sweep of `op=custom` over sizes. `sizes` gets a
    call's arguments and gives its sizes, where those are neither a side of an array nor a scalar.
    Raises ValueError for bad input.
    """
    if not (is_number(within) and within >= 0):
        raise ValueError(f"within should be a share such as 0.05, and is {within!r}")
    with as_value_error():
        found = sweep._sweep() if isinstance(sweep, Tuning) else stored_sweep(sweep, Path(workdir))
        return Portfolio(found, within, sizes)


class Portfolio:
    """Calls the configuration that is fastest at the nearest swept size. `portfolio` makes one."""

    def __init__(
        self, sweep: SizeSweep, within: float, sizes: Callable[..., Mapping[str, Any]] | None
    ) -> None:
        self._sweep, self._within, self._sizes_of = sweep, within, sizes
        self._axes = _size_axes(sweep.rows)
        swept = [[row[key] for key in self._axes.values()] for row in sweep.rows]
        self._table = TimeTable(np.array(swept, float), sweep.times())
        for row, times in zip(sweep.rows, self._table.times, strict=True):
            if not np.isfinite(times).any():
                raise UsageError(f"a busy device left {row['name']} no time: run the sweep again")
        self._chosen = self._table.cover(within)
        self._sources = {name: _sources(sweep, name, key) for name, key in self._axes.items()}
        self._kernels: dict[tuple[Any, ...], Kernel] = {}
        self._lock = threading.Lock()

    @property
    def configs(self) -> list[Params]:
        return [self._sweep.configs[config] for config in self._chosen]

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        """For each swept size: the place of its configuration in `configs`, and the losses."""
        import pandas as pd

        table, points = self._table, np.arange(len(self._table.sizes))
        taken = [table.order_at(size, self._chosen)[0] for size in table.sizes]
        columns = {name: [row[key] for row in self._sweep.rows] for name, key in self._axes.items()}
        figures = {
            "config": list(map(self._chosen.index, taken)),
            "time_us": table.times[points, taken],
            "loss": table.losses[points, taken],
            "held_out_loss": table.held_out_losses(self._within),
        }
        return pd.DataFrame(columns | figures)

    @property
    def held_out_loss(self) -> float:
        """The largest loss at a size, when the choice is made without that size."""
        return float(self.table.held_out_loss.max(skipna=False))

    def config(self, **sizes: float) -> Params:
        """The one that a call of these sizes tries first."""
        return self._order(sizes)[0]

    def kernel(self, **sizes: float) -> Kernel:
        """For these sizes. The first time, it is built and checked in a worker process."""
        if (mark := tuple(sorted(sizes.items()))) not in self._kernels:
            with self._lock:
                if mark not in self._kernels:
                    self._kernels[mark] = self._checked(sizes)
        return self._kernels[mark]

    def __call__(self, *values: Any, **named: Any) -> Any:
        if self._sizes_of:
            return self.kernel(**self._sizes_of(*values, **named))(*values, **named)
        signature = self._sweep.signatures[0]
        has_out = len(values) == len(signature.inputs) and named.keys() == {"out"}
        given = by_name(signature, values, {} if has_out else named)
        sizes = {size: self._size(size, given) for size in self._axes}
        return self.kernel(**sizes)(*values, **named)

    def __repr__(self) -> str:
        losses = (
            f"{self.table.loss.max():.1%} at most, and {self.held_out_loss:.1%} on held-out sizes"
        )
        return f"<a portfolio of {self.configs}, which loses {losses}>"

    def _size(self, size: str, given: Mapping[str, Any]) -> Any:
        for name, axis in self._sources[size]:
            if name in given and axis is None:
                return np.asarray(given[name]).item()
            if name in given and axis is not None and axis < len(getattr(given[name], "shape", ())):
                return int(given[name].shape[axis])
        raise ValueError(
            f"{size} is neither a side of these arrays nor one of these scalars: pass a function "
            "that gives it, as portfolio(..., sizes=FUNCTION)"
        )

    def _order(self, sizes: Mapping[str, float]) -> list[Params]:
        if sizes.keys() != self._axes.keys():
            raise ValueError(f"the sizes are {', '.join(self._axes)}, and not {', '.join(sizes)}")
        order = self._table.order_at(np.array([sizes[n] for n in self._axes], float), self._chosen)
        return [self._sweep.configs[config] for config in order[:_MOST_TRIED]]

    def _checked(self, sizes: Mapping[str, float]) -> Kernel:
        call = self._sweep.call
        keys: dict[str, object] = {size_key(name): value for name, value in sizes.items()}
        keys |= {"tuning": "none", "tuning._target_": f"{Listed.__module__}.{Listed.__name__}"}
        keys |= {"+tuning.configs": self._order(sizes), "sweep.kernels": True, **_BRIEF}
        replaced = {key.lstrip("+") for key in keys}
        kept = (
            text
            for text in call.arguments
            if not _OF_THE_SWEEP.match(text) and text.partition("=")[0].lstrip("+") not in replaced
        )
        arguments = [*kept, *overrides_of(keys)]
        call = dataclasses.replace(call, arguments=arguments, how="tuned")
        with one_kernel(call) as (_, folder), as_value_error():
            return Kernel(package_in(folder))


def _size_axes(rows: Sequence[Row]) -> dict[str, str]:
    """Each swept size's key in the rows, by its name."""
    axes = {}
    for key in (key for key in axes_of(rows) if key != "threads"):  # A busy CPU changes those.
        is_size = key.startswith("op.") or key in UserOp.model_fields
        if not (is_size and all(is_number(row.get(key)) for row in rows)):
            raise UsageError(f"a portfolio is for a sweep of sizes alone, and {key} varies too")
        axes[key.removeprefix("op.")] = key
    if not axes:
        raise UsageError("a portfolio needs a sweep with winners at two sizes or more")
    return axes


def _sources(sweep: SizeSweep, size: str, key: str) -> list[tuple[str, int | None]]:
    """The scalars, and the arrays with their axes, that have equalled this size at every point."""
    found: list[tuple[str, int | None]] | None = None
    for row, signature in zip(sweep.rows, sweep.signatures, strict=True):
        scalars = (one.name for one in signature.arguments if one.constant == repr(row[key]))
        own: list[tuple[str, int | None]] = [(name, None) for name in scalars]
        for operand in signature.operands:
            own += [(operand.name, axis) for axis, n in enumerate(operand.shape) if n == row[key]]
        found = own if found is None else [source for source in found if source in own]
    return sorted(found or [], key=lambda source: source[0] != size)
