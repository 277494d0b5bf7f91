"""A point's row, from its run."""

import ast
import contextlib
from typing import TYPE_CHECKING

from orchestrator.engine.result import FIGURES, ROW_FORMAT, Row
from orchestrator.masks.groups import MASK_KEYS
from orchestrator.tracking import records

if TYPE_CHECKING:
    from mlflow.entities import Run

_CONFIGURED = (
    "op seq_len batch heads head_dim block mask backend plan tuning device device_model threads "
    "dtype baseline baseline_name"
)
_COUNTS = "samples", "trials", "tiles", "boxes", "builds", "launches"


def row_of(run: "Run", swept: list[str]) -> Row:
    params = {key: typed(text) for key, text in run.data.params.items()}
    tags, metrics = run.data.tags, run.data.metrics
    figures = {name: metrics.get(name) for name in FIGURES}
    groups = "op", "mask", *MASK_KEYS
    return {
        "point": int(tags[records.POINT]),
        "name": tags.get(records.NAME, run.info.run_name),
        **{key: params.get(key) for key in _CONFIGURED.split()},
        **{key: tags.get(key) for key in ("status", "error", "note")},
        **figures,
        **{n: int(v) for n, v in figures.items() if n.startswith(_COUNTS) and v is not None},
        "noisy": tags.get("noisy") == "true",
        "disturbed": tags.get("disturbed") == "true",
        "timer": tags.get("timer"),
        "plan_used": params.get("plan_used"),
        "kernel_params": {k[7:]: v for k, v in params.items() if k.startswith("kernel.")},
        "cached": tags.get("cached") == "true",
        "run_id": run.info.run_id,
        "format_version": ROW_FORMAT,
        **{key: params.get(key) for key in swept},
        **{key: value for key, value in params.items() if key.partition(".")[0] in groups},
    }


def typed(text: str) -> object:
    """MLflow keeps a param as its `str`."""
    if text in ("True", "False") or text[:1] in tuple("-0123456789["):
        with contextlib.suppress(ValueError, SyntaxError):
            if str(value := ast.literal_eval(text)) == text:
                return value
    return text
