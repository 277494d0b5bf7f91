"""Sets values in a config and resolves it, a hundred times as fast as OmegaConf.

It knows only scalars, lists of them, and interpolations that are nothing but `${key}`.
"""

import re
from collections.abc import Iterator
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

Place = tuple[Any, ...]
_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*)\}")
_DEEPEST = 16


class PlainConfig:
    def __init__(self, config: DictConfig) -> None:
        self._tree = cast(dict[str, Any], OmegaConf.to_container(config))
        self._special = {place: v for place, v in _leaves(self._tree) if not _is_literal(v)}

    def updated(self, values: list[tuple[str, object]]) -> dict[str, Any] | None:
        """None where it takes OmegaConf. The result shares the sections that are unchanged."""
        tree, special = self._tree, dict(self._special)
        try:
            for key, value in values:
                place = tuple(key.split("."))
                if isinstance(_at(tree, place), dict) or not all(map(_is_literal, _flat(value))):
                    return None
                tree = _with(tree, place, value)
                special = {at: v for at, v in special.items() if at[: len(place)] != place}
            for place, text in special.items():
                tree = _with(tree, place, _followed(tree, text))
        except (KeyError, TypeError):
            return None
        return tree


def _followed(tree: dict[str, Any], value: Any) -> object:
    for _ in range(_DEEPEST):
        if _is_literal(value):
            return value
        if not (isinstance(value, str) and (reference := _REFERENCE.fullmatch(value))):
            break
        value = _at(tree, tuple(reference[1].split(".")))
    raise KeyError(value)


def _is_literal(value: object) -> bool:
    if isinstance(value, str):
        return "${" not in value and "???" not in value
    return value is None or isinstance(value, int | float)


def _flat(value: object) -> Iterator[object]:
    if isinstance(value, list):
        yield from (leaf for item in value for leaf in _flat(item))
    else:
        yield value


def _leaves(tree: object, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(tree, dict | list):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(part, (*place, key))
    else:
        yield place, tree


def _at(tree: Any, place: Place) -> Any:
    for key in place:
        tree = tree[key]
    return tree


def _with(tree: Any, place: Place, value: object) -> Any:
    if not place:
        return value
    changed = tree.copy()
    changed[place[0]] = _with(tree[place[0]], place[1:], value)
    return changed
