"""How MLflow's UI shows one sweep: a saved view of its table, and a colour for each run."""

import colorsys
import itertools
import json
import time
from collections.abc import Mapping
from typing import Any

from orchestrator.tracking import records
from orchestrator.tracking.reader import Reader
from orchestrator.tracking.sweeps import parent_named

_VIEW_TAG, _KEY = "mlflow.sharedViewState.", "kernelsweep"
_MOST_VIEWS = 20  # MLflow allows an experiment 40, and the rest are the user's.
_COLOUR_TAG = "mlflow.runColor"
_FIGURES = "speedup", "time_us", "baseline_time_us", "sparsity", "tflops"
_NAME, _ORDER = "attributes.`Run Name`", "metrics.`speedup`"
_MOST_AXES = 6
_PAGE = 100  # The runs that MLflow's table shows at first.


def prepare(reader: Reader, name: str | None) -> str:
    """The path in the UI's address for this sweep, or else for the latest one."""
    if not (name or reader.sweeps()):
        return "/"
    parent = parent_named(reader, name or "latest")
    info = parent.info
    runs = list(itertools.islice(reader.children(parent, _PAGE, f"{_ORDER} DESC"), _PAGE))
    swept = records.swept_keys(parent.data.params)
    axes = {key: any(key in run.data.metrics for run in runs) for key in swept}
    view = _view(info.run_name, info.run_id, axes or dict.fromkeys(("op", "mask"), False))
    key = f"{_KEY}-{info.run_id}"
    table = f"/#/experiments/{info.experiment_id}/runs?workflowType=machine_learning"
    with reader.editing() as mlflow:
        mlflow.set_experiment_tag(info.experiment_id, _VIEW_TAG + key, view)
        table += f"&viewStateShareKey={key}"
        for tag in _surplus_views(mlflow.get_experiment(info.experiment_id).tags):
            mlflow.delete_experiment_tag(info.experiment_id, tag)
        for run in (run for run in runs if _COLOUR_TAG not in run.data.tags):
            colour = _colour(info.run_id, int(run.data.tags[records.POINT]))
            mlflow.set_tag(run.info.run_id, _COLOUR_TAG, colour, synchronous=True)
    return table


def _surplus_views(tags: Mapping[str, str]) -> list[str]:
    """Those of our views that were opened longest ago."""
    own = [tag for tag in tags if tag.startswith(_VIEW_TAG + _KEY)]
    return sorted(own, key=lambda tag: json.loads(tags[tag]).get("createdAt", 0))[:-_MOST_VIEWS]


def _colour(parent: str, point: int) -> str:
    """Compare's legend has only colours and ids, and MLflow's few colours soon repeat.

    Steps of the golden angle keep any number of hues apart. Each sweep starts at its own.
    """
    hue = (int(parent[:4], 16) / 16**4 + point * (3 - 5**0.5) / 2) % 1
    channels = colorsys.hls_to_rgb(hue, (0.45, 0.3, 0.65)[point // 5 % 3], 0.75)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def _view(name: str, parent: str, axes: Mapping[str, bool]) -> str:
    """`axes` says which are numbers. Those are metrics too, which unlike params sort as such."""
    axes = dict(list(axes.items())[:_MOST_AXES])
    swept = [f"{'metrics' if is_number else 'params'}.`{key}`" for key, is_number in axes.items()]
    columns = [*swept, *(f"metrics.`{key}`" for key in _FIGURES), "tags.`status`", "tags.`noisy`"]
    numbers = [key for key, is_number in axes.items() if is_number]
    x = "sparsity" if not numbers or any("mask" in key for key in axes) else numbers[0]
    across, up = ({"type": "METRIC", "key": key} for key in (x, "speedup"))
    charts: list[dict[str, Any]] = [
        {"type": "SCATTER", "xaxis": across, "yaxis": up},
        {"type": "BAR", "metricKey": "speedup"},
        {"type": "BAR", "metricKey": "time_us"},
    ]
    if len(axes) > 1:
        texts = [key for key in axes if key not in numbers]
        lines = {"selectedParams": texts, "selectedMetrics": [*numbers, "speedup"]}
        charts.insert(1, {"type": "PARALLEL", **lines})
    placed = {
        "metricSectionId": _KEY,
        "runsCountToCompare": _PAGE,
        "isGenerated": False,
        "deleted": False,
    }
    state = {
        "searchFilter": f"tags.`{records.PARENT}` = '{parent}'",
        "orderByKey": _ORDER,
        "orderByAsc": False,
        "selectedColumns": list(dict.fromkeys(columns)),
        "columnOrder": [_NAME, "runDateAndNestInfo", *dict.fromkeys(columns)],
        "columnWidths": {_NAME: 320},
        "runsHiddenMode": "SHOW_ALL",
        "compareRunCharts": [{"uuid": f"{_KEY}{at}", **placed, **c} for at, c in enumerate(charts)],
        "compareRunSections": [
            {"uuid": _KEY, "name": "This sweep", "display": True, "isReordered": True, "columns": 2}
        ],
        "isAccordionReordered": True,
    }
    now = int(time.time() * 1e3)
    return json.dumps({"name": name[:80], "createdAt": now, "state": json.dumps(state)})
