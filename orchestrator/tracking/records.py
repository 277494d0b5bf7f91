"""All that is to be logged to one run, as plain data that MLflow accepts."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from orchestrator.util.files import file_name
from orchestrator.util.keys import digest

RunStatus = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]

FORMAT = 1  # Of the runs.
FORMAT_TAG = "kernelsweep.format"
PARENT = "mlflow.parentRunId"
DESCRIPTION = "mlflow.note.content"
SWEEP = "kernelsweep.sweep"
REFRESH = "kernelsweep.refresh"  # On a parent of cache=refresh: which one.
ATTEMPT = "kernelsweep.attempt"  # On a parent: the journal of the command that last opened it.
DESCRIBED = "kernelsweep.described"  # On a parent: a hash of the description that we wrote.
REPEATED = "kernelsweep.repeated"  # On a parent: when its command last ran with nothing to do.
POINT = "kernelsweep.point"
NAME = "kernelsweep.name"  # On a child: the name in its row.
SOURCE = "kernelsweep.source"  # On a child: a hash of its kernel's source.
KEY = "kernelsweep.key"
VERDICT = "kernelsweep.verdict"  # Only on a child that needs no second try.
SWEPT = "swept."  # On a parent, it starts the param that has an axis's values.

WHOLE_VALUES = "whole_values"
_LONGEST_NAME, _LONGEST_VALUE = 250, 6000  # MLflow's limits.
# PostgreSQL refuses NUL, and nothing encodes the surrogates that stand for undecodable bytes.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True)
class RunRecord:
    """The contents of one run, which the outbox stores and the client writes."""

    name: str
    status: RunStatus
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, list[tuple[int, float]]] = field(default_factory=dict)  # Steps and values.
    files: dict[str, bytes] = field(default_factory=dict)


def record(
    name: str,
    status: RunStatus,
    params: Mapping[str, object] = {},
    tags: Mapping[str, object] = {},
    metrics: Mapping[str, float] = {},
    series: Mapping[str, Sequence[tuple[int, float]]] = {},
    files: Mapping[str, bytes] = {},
) -> RunRecord:
    """A text that MLflow can't hold is cut, and kept whole among the files."""
    whole: dict[str, bytes] = {}

    def held(kind: str, key: str, value: object, longest: int = _LONGEST_VALUE) -> str:
        text = str(value)
        if len(text) <= longest and not _UNSTORABLE.search(text):
            return text
        path = f"{WHOLE_VALUES}/{file_name(f'{kind}_{key}')}.json"
        whole[path] = json.dumps({"key": key, "value": text}, indent=1).encode()
        hint = f" [whole in {path}]"
        return _UNSTORABLE.sub("\ufffd", text[: longest - len(hint)]) + hint

    steps = {key: [(0, value)] for key, value in metrics.items()} | dict(series)
    return RunRecord(
        held("run", "name", name, _LONGEST_NAME),
        status,
        {_name(key): held("param", key, value) for key, value in params.items()},
        {_name(key): held("tag", key, value) for key, value in tags.items()},
        {_metric_name(key): [(step, float(value)) for step, value in steps[key]] for key in steps},
        dict(files) | whole,
    )


def paged(search: Callable[..., Any], *arguments: object, size: int) -> Iterator[Any]:
    """The results of one of MLflow's searches. A page of `size` is asked for once it is needed."""
    yield from (page := search(*arguments, max_results=size))
    while page.token:
        yield from (page := search(*arguments, max_results=size, page_token=page.token))


def swept_keys(params: Mapping[str, str]) -> list[str]:
    return [key.removeprefix(SWEPT) for key in params if key.startswith(SWEPT)]


def _metric_name(key: str) -> str:
    """It may have one slash."""
    group, slash, rest = key.partition("/")
    name = f"{_name(group)}/{_name(rest)}"
    return name if slash and group and rest and len(name) <= _LONGEST_NAME else _name(key)


def _name(key: str) -> str:
    """Two keys never get one name."""
    name = re.sub(r"[^\w .:-]|^\.", "_", key)
    return key if name == key and len(key) <= _LONGEST_NAME else f"{name[:240]}-{digest(key)[:8]}"


# By point: its mark, and the id of the verdict that the cache has for it.
Expected = Mapping[int, tuple[str, str | None]]


class Child(NamedTuple):
    """A point's run, as its parent has it."""

    id: str
    status: str
    mark: str | None
    verdict: str | None  # Only if it needs no second try.


Children = dict[int, Child]  # By point.
