"""`orchestrator.results`."""

import os
from pathlib import Path

import pandas as pd

from orchestrator.engine.result import FIGURES, Row
from orchestrator.report.curves import axes_of, break_evens
from orchestrator.tracking.sweeps import find_sweep
from orchestrator.util.errors import as_value_error


def results(
    sweep: "str | os.PathLike[str]" = "latest", workdir: "str | os.PathLike[str]" = "."
) -> pd.DataFrame:
    """A sweep's rows, each with the break-even sparsity of its curve.

    Raises ValueError where there is no such sweep.
    """
    with as_value_error():
        found = find_sweep(os.fspath(sweep), Path(workdir))
    return frame_of(found.rows, found.name, found.run_id)


def frame_of(rows: list[Row], name: str, run_id: str | None) -> pd.DataFrame:
    if not rows:  # A dry run has none.
        return pd.DataFrame()
    axes = axes_of(rows)
    crossings = {
        id(row): crossing.sparsity
        for crossing in break_evens(rows, axes)
        for row in crossing.line
        if crossing.kind == "at"
    }
    frame = pd.DataFrame(row | {"break_even_sparsity": crossings.get(id(row))} for row in rows)
    for column in (*FIGURES, "break_even_sparsity"):  # A column of nulls would hold objects.
        frame[column] = pd.to_numeric(frame[column])
    frame.attrs = {"name": name, "run_id": run_id, "axes": axes}
    return frame
