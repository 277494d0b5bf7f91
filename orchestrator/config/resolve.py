"""Sets a job's plain values on a composed config, and resolves its interpolations."""

import copy
import re
from collections.abc import Callable
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError

from orchestrator.util.errors import UsageError

Values = list[tuple[str, object]]
_PLAIN_REFERENCE = re.compile(r"\$\{(\w+)[\w.]*\}")


def resolved(config: DictConfig) -> dict[str, Any]:
    _excuse_path(config)
    plain = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return cast(dict[str, Any], plain)


class Resolver:
    """For jobs that set the same keys on one config.

    OmegaConf takes milliseconds for a whole config. So a top-level section is resolved once for
    each choice of the values that it depends on, and jobs share it.
    """

    def __init__(self, base: DictConfig, keys: list[str], unknown: Callable[[str], str]) -> None:
        """`unknown` gives the message for a key that the config doesn't have."""
        self._base, self._config, self._unknown = base, copy.deepcopy(base), unknown
        tops = [re.split(r"[.\[]", key)[0] for key in keys]
        self._places = {
            name: None if reads is None else [at for at, top in enumerate(tops) if top in reads]
            for name, reads in _dependencies(base).items()
        }
        self._sections: dict[tuple[str, ...], object] = {}

    def resolve(self, values: Values) -> dict[str, Any]:
        texts = [repr(value) for _, value in values]
        if any(isinstance(value, dict) for _, value in values) or "${" in "".join(texts):
            return resolved(self._updated(copy.deepcopy(self._base), values))
        found, is_updated = {}, False
        for name, places in self._places.items():
            mark = name, *[texts[at] for at in places or ()]
            if places is None or mark not in self._sections:
                if not is_updated:
                    _excuse_path(self._updated(self._config, values))
                self._sections[mark], is_updated = _section(self._config, name), True
            found[name] = self._sections[mark]
        return found

    def _updated(self, config: DictConfig, values: Values) -> DictConfig:
        for key, value in values:
            try:
                OmegaConf.update(config, key, value, merge=True)
            except (ConfigAttributeError, ConfigKeyError) as error:
                raise UsageError(self._unknown(key)) from error
        return config


def _dependencies(config: DictConfig) -> dict[str, set[str] | None]:
    """The sections that each one reads, itself included. None where that can't be told."""
    plain = cast(dict[str, object], OmegaConf.to_container(config))
    texts = {name: repr(section) for name, section in plain.items()}

    def reach(name: str) -> set[str] | None:
        found = [name]
        for text in (texts.get(section, "") for section in found):
            if "${" in _PLAIN_REFERENCE.sub("", text):
                return None
            found += set(_PLAIN_REFERENCE.findall(text)).difference(found)
        return set(found)

    return {name: reach(name) for name in texts}


def _section(config: DictConfig, name: str) -> object:
    if OmegaConf.is_config(section := config[name]):
        return OmegaConf.to_container(section, resolve=True, throw_on_missing=True)
    return section


def _excuse_path(config: DictConfig) -> None:
    """An expression's text stands in for its path."""
    if OmegaConf.select(config, "op.text") is not None and OmegaConf.is_missing(config.op, "path"):
        config.op.path = None
