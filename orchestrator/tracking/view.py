"""A saved view of MLflow's table that shows one sweep. Its form is that of MLflow's own UI."""

import json
import time
from collections.abc import Mapping
from typing import Any

from orchestrator.tracking import records

# MLflow allows a user 40 views, so ours takes the same place each time.
KEY = "kernelsweep"
TAG = f"mlflow.sharedViewState.{KEY}"
_FIGURES = "speedup", "time_us", "baseline_time_us", "sparsity", "tflops"
_NAME = "attributes.`Run Name`"
_MOST_AXES = 6


def view_of(name: str, parent: str, axes: Mapping[str, bool]) -> str:
    """`axes` says which are numbers. Those are metrics too, which unlike params sort as such."""
    axes = dict(list(axes.items())[:_MOST_AXES])
    swept = [f"{'metrics' if is_number else 'params'}.`{key}`" for key, is_number in axes.items()]
    columns = [*swept, *(f"metrics.`{key}`" for key in _FIGURES), "tags.`status`", "tags.`noisy`"]
    numbers = [key for key, is_number in axes.items() if is_number]
    x = "sparsity" if not numbers or any("mask" in key for key in axes) else numbers[0]
    charts: list[dict[str, Any]] = [
        {"type": "SCATTER", "xaxis": _metric(x), "yaxis": _metric("speedup")},
        {"type": "BAR", "metricKey": "speedup"},
        {"type": "BAR", "metricKey": "time_us"},
    ]
    if len(axes) > 1:
        lines = [key for key in axes if key not in numbers], [*numbers, "speedup"]
        charts.insert(
            1, {"type": "PARALLEL", "selectedParams": lines[0], "selectedMetrics": lines[1]}
        )
    placed = {
        "metricSectionId": KEY,
        "runsCountToCompare": 100,
        "isGenerated": False,
        "deleted": False,
    }
    state = {
        "searchFilter": f"tags.`{records.PARENT}` = '{parent}'",
        "orderByKey": "metrics.`speedup`",
        "orderByAsc": False,
        "selectedColumns": list(dict.fromkeys(columns)),
        "columnOrder": [_NAME, "runDateAndNestInfo", *dict.fromkeys(columns)],
        "columnWidths": {_NAME: 320},
        "runsHiddenMode": "SHOW_ALL",
        "compareRunCharts": [{"uuid": f"{KEY}{at}", **placed, **c} for at, c in enumerate(charts)],
        "compareRunSections": [
            {"uuid": KEY, "name": "This sweep", "display": True, "isReordered": True, "columns": 2}
        ],
        "isAccordionReordered": True,
    }
    now = int(time.time() * 1e3)
    return json.dumps({"name": name[:80], "createdAt": now, "state": json.dumps(state)})


def _metric(key: str) -> dict[str, str]:
    return {"type": "METRIC", "key": key}
