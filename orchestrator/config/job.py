"""What Hydra sets up around one job, set up around a whole sweep: its variables and its time."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override, setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.util.caches import per_sweep
from orchestrator.util.errors import UsageError

_start = per_sweep(datetime.now)


@contextmanager
def whole_sweep(master: DictConfig) -> Iterator[None]:
    """A caller that is a Hydra app gets its own config back afterwards."""
    callers_config = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(master)  # For ${hydra:...} in configs.
    # Hydra's own reads the clock again for each copy of the config, and for each pattern.
    OmegaConf.register_new_resolver("now", _start().strftime, use_cache=True, replace=True)
    try:
        with env_override(environment_of(master)):
            yield
    finally:
        HydraConfig.instance().cfg = callers_config
        setup_globals()


def environment_of(master: DictConfig) -> dict[str, str]:
    """`hydra.job.env_set`, to which Hydra has added the variables of `env_copy`."""
    variables = {}
    for name in master.hydra.job.env_set:
        try:
            value = master.hydra.job.env_set[name]
        except OmegaConfBaseException as error:
            cause = str(error).splitlines()[0]
            raise UsageError(
                f"hydra.job.env_set.{name} holds for the whole sweep: {cause}"
            ) from error
        if value is None:  # As ${hydra:job.num} is, since points are no jobs.
            raise UsageError(f"hydra.job.env_set.{name} has no value for the whole sweep")
        variables[name] = value
    return variables


def unresolved_environment(config: DictConfig) -> dict[str, str]:
    """The same, in a form that resolves in a config without the section `hydra`."""
    variables = cast(dict[str, str], OmegaConf.to_container(config.hydra.job.env_set))
    return {name: text.replace("${hydra.", "${hydra:") for name, text in variables.items()}


def require_same(own: Mapping[str, object], common: Mapping[str, str]) -> None:
    """Points share processes and builds, so they can't have variables of their own."""
    for name in sorted(own.keys() | common.keys()):
        if name not in own or str(own[name]) != common.get(name):
            raise UsageError(
                f"hydra.job.env_set.{name} holds for the whole sweep, and cannot be swept"
            )


def missing_variable(error: KeyError) -> str | None:
    """Hydra looks up those of `env_copy` in `os.environ`, and lets its error pass."""
    names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    return error.args[0] if names[-2:] == ["_load_configuration_impl", "__getitem__"] else None
