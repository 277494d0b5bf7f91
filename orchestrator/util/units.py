"""Amounts as users type them."""

import re

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {
    f"{prefix}{suffix}": 1024**power
    for power, prefix in enumerate(("", "k", "m", "g", "t"))
    for suffix in ("", "b", "ib")
}


def seconds(text: str) -> float:
    return _amount(text, _SECONDS, "seconds, or a time such as 90m, 8h or 30d")


def size(text: str) -> float:
    return _amount(text, _BYTES, "bytes, or a size such as 500M or 2G")


def _amount(text: str, units: dict[str, int], expected: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([a-z]*)", text.strip().lower())
    if not found or found[2] not in units:
        raise ValueError(f"should be {expected}")
    return float(found[1]) * units[found[2]]
