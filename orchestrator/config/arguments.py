"""Respells what users would type, where Hydra wants it otherwise."""

import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from orchestrator.masks.groups import MASK_KEYS
from orchestrator.sweeps.axes import filled_key
from orchestrator.util.errors import UsageError


def _as_override(argument: str) -> str:
    if argument == "--dry-run":
        return "sweep.dry_run=true"
    key, _, text = argument.partition("=")
    is_quoted = re.fullmatch(r"""\[.*\]|'[^']*'|"[^"]*"|null""", text)
    if key == "sweep.where" and not is_quoted:  # Hydra's grammar has no place for operators.
        return f"{key}={QuotedString(text, Quote.single).with_quotes()}"
    return argument


def respelt(arguments: list[str]) -> list[str]:
    arguments = [re.sub(rf"^(?=({'|'.join(MASK_KEYS)})=[^{{])", "mask@", a) for a in arguments]
    arguments = list(map(_as_override, arguments))
    parser = OverridesParser.create()
    swept: dict[str, bool] = {}
    for argument in arguments:
        if re.match(r"[\w@.]+=", argument):
            with contextlib.suppress(HydraException):  # Hydra reports it when it gets there.
                swept[argument] = parser.parse_override(argument).is_sweep_override()
    groups = tuple(f"{filled_key(a.partition('=')[0])}." for a in swept if swept[a])
    # Hydra first composes a sweep without its swept keys, and so would look for a key of a swept
    # group in the group's default option. As a sweep of one value, it is set for each point only.
    return [
        "{}=choice({})".format(*argument.split("=", 1))
        if swept.get(argument) is False and argument.startswith(groups)
        else argument
        for argument in arguments
    ]


def spelt(value: Any, literal: bool = False) -> str:
    """In Hydra's grammar. In a `literal` text, ${...} is not interpolated."""
    if isinstance(value, str | os.PathLike):
        text = escaped(str(value)) if literal else str(value)
        return QuotedString(text, Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{spelt(part, literal)}" for key, part in value.items()) + "}"
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        return spelt(value.tolist(), literal)
    if isinstance(value, Sequence):
        return f"[{','.join(spelt(part, literal) for part in value)}]"
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    raise UsageError(f"a config cannot hold {value!r}: give a number, a text, a tuple or a dict")


def escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", lambda found: 2 * found[1] + "\\${", text)
