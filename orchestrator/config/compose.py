"""Composes the config of each job of a sweep."""

import copy
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue

from orchestrator.config.arguments import filled_key
from orchestrator.config.messages import unknown_key
from orchestrator.errors import UsageError


@dataclass(frozen=True)
class Composed:
    config: dict[str, Any]
    choices: dict[str, str]
    swept: dict[str, Any]


def resolved(config: DictConfig) -> dict[str, Any]:
    # An expression's text stands in for its path.
    if OmegaConf.select(config, "op.text") is not None and OmegaConf.is_missing(config.op, "path"):
        config.op.path = None
    plain = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return cast(dict[str, Any], plain)


def by_key(choices: Mapping[str, str | None]) -> dict[str, str]:
    """Hydra's choices by the key that each one fills."""
    return {filled_key(name): choice for name, choice in choices.items() if choice}


def compose_jobs(
    loader: ConfigLoader, master: DictConfig, jobs: Sequence[Sequence[str]]
) -> Iterator[Composed]:
    """Composing takes Hydra about 90 ms, so it happens once for each choice of config groups.

    Plain values are then set on a copy.
    """
    parse = functools.cache(OverridesParser.create(config_loader=loader).parse_override)
    is_group = functools.cache(lambda key: bool(loader.get_group_options(key)))

    def is_plain(override: Override) -> bool:
        if override.type is not OverrideType.CHANGE or override.package is not None:
            return False
        return not is_group(override.key_or_group) or isinstance(override.value(), dict)

    @functools.cache
    def base(texts: tuple[str, ...]) -> tuple[DictConfig, dict[str, str]]:
        config = loader.load_sweep_config(master, list(texts))
        choices = by_key(config.hydra.runtime.choices)
        with open_dict(config):
            del config["hydra"]
        return config, choices

    everywhere = set.intersection(*map(set, jobs))
    axes = dict.fromkeys(
        _key(parse(text)) for job in jobs for text in job if text not in everywhere
    )
    # An option that can't run without a value of the user's is not one that a glob asks for.
    settings = cast(dict[str, Any], OmegaConf.to_container(master.hydra))
    typed = [text.partition("=")[::2] for text in settings["overrides"]["task"]]
    typed += (settings["sweeper"].get("params") or {}).items()
    globbed = {filled_key(key) for key, value in typed if str(value).startswith("glob(")}
    skipped: dict[str, None] = {}
    for job in jobs:
        shared, choices = base(tuple(text for text in job if not is_plain(parse(text))))
        config = copy.deepcopy(shared)
        overrides = list(filter(is_plain, map(parse, job)))
        masked = any(override.key_or_group.startswith("mask.") for override in overrides)
        if "op" in globbed and masked and choices.get("mask") == "none":
            skipped[f"op={choices['op']} (has no mask)"] = None
            continue
        for override in overrides:
            try:
                OmegaConf.update(config, override.key_or_group, override.value(), merge=True)
            except (ConfigAttributeError, ConfigKeyError) as error:
                message = unknown_key(override.key_or_group, shared, choices)
                raise UsageError(message) from error
        given = {_key(parse(text)): _scalar(parse(text)) for text in job if text not in everywhere}
        # A key that only other grids sweep has its default here, or else no value.
        swept = {
            key: given[key] if key in given else _default(config, choices, key) for key in axes
        }
        try:
            yield Composed(resolved(config), choices, swept)
        except MissingMandatoryValue as error:
            group = str(error.full_key).partition(".")[0]
            if group not in globbed or group not in swept:
                raise
            skipped[f"{group}={swept[group]} (needs {error.full_key})"] = None
    if skipped:
        print(f"glob leaves out {', '.join(skipped)}", file=sys.stderr)


def _key(override: Override) -> str:
    return override.package or override.key_or_group


def _default(config: DictConfig, choices: dict[str, str], key: str) -> object:
    value = choices.get(key) or OmegaConf.select(config, key, default=None)
    return value if isinstance(value, int | float | str) else None


def _scalar(override: Override) -> object:
    value = override.value()
    return value if isinstance(value, int | float | str) else override.get_value_element_as_str()
