"""`orchestrator.results`."""

import os
from pathlib import Path

import pandas as pd

from orchestrator.errors import as_value_error
from orchestrator.report.axes import axes_of
from orchestrator.report.break_even import break_evens
from orchestrator.result import FIGURES
from orchestrator.tracking.sweeps import find_sweep


def results(
    sweep: "str | os.PathLike[str]" = "latest", workdir: "str | os.PathLike[str]" = "."
) -> pd.DataFrame:
    """A sweep's rows, each with the break-even sparsity of its curve.

    Raises ValueError where there is no such sweep.
    """
    with as_value_error():
        found = find_sweep(os.fspath(sweep), Path(workdir))
    axes = axes_of(found.rows)
    crossings = {
        id(row): crossing.sparsity
        for crossing in break_evens(found.rows, axes)
        for row in crossing.line
        if crossing.kind == "at"
    }
    frame = pd.DataFrame(
        row | {"break_even_sparsity": crossings.get(id(row))} for row in found.rows
    )
    for name in (*FIGURES, "break_even_sparsity"):  # A column of nulls would hold objects.
        frame[name] = pd.to_numeric(frame[name])
    frame.attrs = {"name": found.name, "run_id": found.run_id, "axes": axes}
    return frame
