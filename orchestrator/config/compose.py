"""Composes the config of each job of a sweep."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue

from orchestrator.config import job as hydra_job
from orchestrator.config.messages import unknown_key
from orchestrator.config.resolve import Resolver, Values
from orchestrator.sweeps.axes import Job, Space, filled_key

_NUMBER = re.compile(r"([+\w.]+)=((?:0|[1-9][0-9]*)(?:\.[0-9]+)?)")
_ENV_SET = "_env_set"  # Where a base has `hydra.job.env_set`, so that each job resolves it.


@dataclass(frozen=True)
class Composed:
    """The resolved config of one job."""

    config: dict[str, Any]
    choices: dict[str, str]
    swept: dict[str, Any]
    callables: dict[str, object] = field(default_factory=dict)  # By config group.


class PythonValue(NamedTuple):
    """An array or a callable that a config group is set to, under a name that no option has."""

    overrides: Job  # They take the place of the one that names it.
    callable: object = None


PythonValues = Mapping[tuple[str, str], PythonValue]  # By group and name.


@dataclass(frozen=True)
class Single:
    """A job that Hydra has composed."""

    job: Composed
    has_globs = False

    def given(self, job: Job) -> dict[str, object]:
        return {}

    def compose(self, job: Job) -> Composed:
        return self.job


def by_key(choices: Mapping[str, str | None]) -> dict[str, str]:
    """Hydra's choices by the key that each one fills."""
    return {filled_key(name): choice for name, choice in choices.items() if choice}


@dataclass(frozen=True)
class _Base:
    config: DictConfig
    choices: dict[str, str]
    resolvers: dict[tuple[str, ...], Resolver] = field(default_factory=dict)  # By the keys set.

    def resolve(self, values: Values) -> dict[str, Any]:
        if (keys := tuple(key for key, _ in values)) not in self.resolvers:
            unknown = functools.partial(unknown_key, config=self.config, choices=self.choices)
            self.resolvers[keys] = Resolver(self.config, list(keys), unknown)
        return self.resolvers[keys].resolve(values)


class Composer:
    """Composing takes Hydra about 90 ms, so it happens once for each choice of config groups.

    Plain values are then set on a copy.
    """

    def __init__(
        self, loader: ConfigLoader, master: DictConfig, space: Space, values: PythonValues
    ) -> None:
        self._loader, self._master, self._values = loader, master, values
        self._parser = OverridesParser.create(config_loader=loader)
        self._parse = functools.cache(self._parsed)
        self._is_group = functools.cache(lambda key: bool(loader.get_group_options(key)))
        self._bases: dict[tuple[str, ...], _Base] = {}
        self._environment = hydra_job.environment_of(master)
        self._constants = space.constants()
        self._axes = list(space.swept_values())
        # An option that can't run without a value of the user's is not one that a glob asks for.
        settings = cast(dict[str, Any], OmegaConf.to_container(master.hydra))
        task = settings["overrides"]["task"]
        # Hydra has composed `master` with these, so a job that has no others needs no composing.
        self._of_master = [_meaning(o) for o in map(self._parse, task) if not o.is_sweep_override()]
        typed = [text.partition("=")[::2] for text in task]
        typed += (settings["sweeper"].get("params") or {}).items()
        self._globbed = {filled_key(key) for key, value in typed if str(value).startswith("glob(")}

    @property
    def has_globs(self) -> bool:
        """Only then may `compose` leave a job out."""
        return bool(self._globbed)

    def given(self, job: Job) -> dict[str, object]:
        """The keys that the job sets. They are known without composing it."""
        overrides = (self._parse(text) for text in job if "${" not in text)
        return {_key(o): o.value() for o in overrides if not isinstance(o.value(), dict)}

    def compose(self, job: Job) -> Composed | str:
        """Or, for an option that a glob need not have named, why it is left out."""
        typed = list(map(self._parse, job))
        named = [self._values.get((_key(o), str(o.value()))) for o in typed]
        texts = (
            value.overrides if value else [text] for text, value in zip(job, named, strict=True)
        )
        overrides = [self._parse(text) for some in texts for text in some]
        base = self._base(overrides)
        values: Values = [(o.key_or_group, o.value()) for o in overrides if self._is_plain(o)]
        masked = any(key.startswith("mask.") for key, _ in values)
        if "op" in self._globbed and masked and base.choices.get("mask") == "none":
            return f"op={base.choices['op']} (has no mask)"
        own = zip(job, typed, strict=True)
        given = {_key(o): _scalar(o) for text, o in own if text not in self._constants}
        try:
            config = base.resolve(values)
        except MissingMandatoryValue as error:
            group = str(error.full_key).partition(".")[0]
            if group not in self._globbed or group not in given:
                raise
            return f"{group}={given[group]} (needs {error.full_key})"
        hydra_job.require_same(config.pop(_ENV_SET, {}), self._environment)
        # A key that only other grids sweep has its default here, or else no value.
        swept = {k: given[k] if k in given else _default(config, base, k) for k in self._axes}
        python = [(o, value) for o, value in zip(typed, named, strict=True) if value]
        named_choices = {_key(o): str(o.value()) for o, _ in python}
        choices = base.choices | named_choices if python else base.choices
        callables = {_key(o): value.callable for o, value in python if value.callable is not None}
        return Composed(config, choices, swept, callables)

    def _parsed(self, text: str) -> Override:
        """Hydra's parser takes a millisecond, and a long axis is nearly always one of numbers."""
        if not (number := _NUMBER.fullmatch(text)):
            return self._parser.parse_override(text)
        value = float(number[2]) if "." in number[2] else int(number[2])
        return replace(self._parse(f"{number[1]}=-1"), _value=value, input_line=text)

    def _is_plain(self, override: Override) -> bool:
        if override.package is not None or override.type is OverrideType.DEL:
            return False
        if override.key_or_group.startswith("hydra.job.env_"):
            return False
        if isinstance(override.value(), dict):
            return override.type is OverrideType.CHANGE
        return "." in override.key_or_group or not self._is_group(override.key_or_group)

    def _base(self, overrides: list[Override]) -> _Base:
        """It has the keys that the job adds, with the values of the first job that added them."""
        shaping = [
            o for o in overrides if not self._is_plain(o) or o.type is not OverrideType.CHANGE
        ]
        texts = [str(override.input_line) for override in shaping]
        key = tuple(
            o.get_key_element() if self._is_plain(o) else text
            for o, text in zip(shaping, texts, strict=True)
        )
        if key not in self._bases:
            whole = self._master
            if any(_meaning(override) not in self._of_master for override in shaping):
                whole = self._loader.load_sweep_config(self._master, texts)
            keys = [str(name) for name in whole if name not in ("hydra", "sweep")]
            config = OmegaConf.masked_copy(whole, keys)
            if variables := hydra_job.unresolved_environment(whole):
                config[_ENV_SET] = variables
            OmegaConf.set_struct(config, True)
            self._bases[key] = _Base(config, by_key(whole.hydra.runtime.choices))
        return self._bases[key]


def value_at(config: Mapping[str, Any], choices: Mapping[str, str], key: str) -> object:
    """A group stands for its choice. Raises KeyError."""
    if key in choices:
        return choices[key]
    value: Any = config
    for part in key.split("."):
        if not isinstance(value, dict) or part not in value:
            raise KeyError(key)
        value = value[part]
    return value


def _meaning(override: Override) -> tuple[str, object]:
    return override.get_key_element(), override.value()


def _key(override: Override) -> str:
    return override.package or override.key_or_group


def _default(config: dict[str, Any], base: _Base, key: str) -> object:
    try:
        value = value_at(config, base.choices, key)
    except KeyError:
        return None
    return value if isinstance(value, int | float | str) else None


def _scalar(override: Override) -> object:
    value = override.value()
    return value if isinstance(value, int | float | str) else override.get_value_element_as_str()
