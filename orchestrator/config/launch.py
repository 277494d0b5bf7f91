"""From Hydra's configs to a running sweep. The command line and Python both come through here."""

import argparse
import os
import re
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from orchestrator.config import compose
from orchestrator.config.arguments import respelt, spelt
from orchestrator.config.compose import Composed, Composer, PythonValues, Single
from orchestrator.config.expand import expand
from orchestrator.config.job import whole_sweep
from orchestrator.config.loader import config_loader
from orchestrator.config.messages import as_usage_error
from orchestrator.config.resolve import resolved
from orchestrator.config.validate import Validator, space_settings
from orchestrator.sweeps.axes import Space
from orchestrator.sweeps.points import GridSampler
from orchestrator.sweeps.run import Finished, Invocation, run_sweep
from orchestrator.sweeps.settings import SpaceSettings
from orchestrator.util.errors import UsageError


def space_of(loader: ConfigLoader, master: DictConfig, arguments: Sequence[str]) -> Space:
    """The jobs of `-m`. Each of the sweeper's `grids` adds its keys to its `params`."""
    with whole_sweep(master):
        sweeper = cast(dict[str, Any], OmegaConf.to_container(master.hydra.sweeper, resolve=True))
        params = sweeper.get("params") or {}
        grids = [
            [f"{k}={v}" for k, v in (params | grid).items()]
            for grid in sweeper.get("grids") or [{}]
        ]
        return expand(loader, grids, arguments, space_settings(master))


def launch_many(
    loader: ConfigLoader, master: DictConfig, space: Space, how: Invocation, values: PythonValues
) -> Finished:
    """Run the jobs as one sweep."""
    with whole_sweep(master):
        composer = Composer(loader, master, space, values)
        return _launch(space, composer, space_settings(master), master.hydra.sweep.dir, how)


def launch_arguments(arguments: Sequence[str], how: Invocation, values: PythonValues) -> Finished:
    """Run a command line as under `-m`, without making Hydra's app of this process."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config-dir", "-cd", action="append", default=[])
    flags, overrides = parser.parse_known_args(arguments)
    with as_usage_error():
        loader = config_loader(flags.config_dir)
        overrides = respelt(overrides)
        named = {
            respelt([f"{k}={spelt(n)}"])[0]: value.overrides for (k, n), value in values.items()
        }
        known = [text for typed in overrides for text in named.get(typed, [typed])]
        master = loader.load_configuration("config", known, RunMode.MULTIRUN, from_shell=False)
        own = [text for text in overrides if not re.match(r"[+~]*hydra[./]", text)]
        return launch_many(loader, master, space_of(loader, master, own), how, values)


def launch_one(config: DictConfig) -> Finished:
    """Run a job that Hydra has composed."""
    runtime, settings = HydraConfig.get().runtime, space_settings(config)
    if HydraConfig.get().mode is RunMode.RUN:
        needs = {"zip": settings.zip, "named": settings.named, "search": settings.search.trials}
        for key in (key for key, value in needs.items() if value):
            raise UsageError(f"sweep.{key} needs a sweep: add -m")
    with open_dict(config):
        config.pop("sweep", None)
    job = Composed(resolved(config), compose.by_key(runtime.choices), {})
    return _launch(Space.of_jobs([()]), Single(job), settings, runtime.output_dir, "command")


def _launch(
    space: Space, source: Composer | Single, settings: SpaceSettings, folder: str, how: Invocation
) -> Finished:
    arguments = cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task))
    environment = {name: os.environ[name] for name in HydraConfig.get().job.env_set}
    # Paths are relative to where the command was typed, also under hydra.job.chdir.
    with chdir(HydraConfig.get().runtime.cwd):
        sampler = GridSampler(space, validator := Validator(source, settings), settings)
        if settings.search.trials:
            from orchestrator.sweeps.tpe_sampler import TpeSampler  # Optuna is slow to import.

            sampler = TpeSampler(space, validator, settings)
        return run_sweep(sampler, Path(folder), arguments, environment, how)
