"""Turns the complaints of Hydra into one line in the user's terms."""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, errors
from yaml import YAMLError

from orchestrator.masks.groups import MASK_KEYS
from orchestrator.util.errors import UsageError


def unknown_key(key: str, config: DictConfig, choices: Mapping[str, str]) -> str:
    if (group := key.partition(".")[0]) in MASK_KEYS and group not in config:
        return f"{group} has no keys until it is chosen, as with {group}=random"
    parent, _, name = key.rpartition(".")
    section = OmegaConf.select(config, parent, default=None) if parent else config
    keys = section if isinstance(section, DictConfig) else []
    names = [str(key) for key in keys if key not in ("hydra", "_target_")]
    owner = f"{parent}={choices[parent]}" if parent in choices else parent or "the config"
    return f"unknown key {key}: {owner} has {_options(name, names, 'no keys')}"


def _options(wanted: str, names: list[str], otherwise: str) -> str:
    close = difflib.get_close_matches(wanted, names, n=1)
    return (", ".join(names) or otherwise) + (f". Did you mean {close[0]}?" if close else "")


def of_hydra(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return f"{group}={name}: choose from {_options(name, list(error.options), 'nothing')}"
    if isinstance(error, errors.MissingMandatoryValue):
        has_text = error.full_key == "op.path" and "text" in list(error.parent_node or ())
        return f"{error.full_key}{' or op.text' if has_text else ''} needs a value"
    cause = error.__cause__
    if (
        isinstance(cause, errors.ConfigAttributeError | errors.ConfigKeyError)
        and cause.parent_node is not None
    ):
        root = cause.parent_node._get_root()  # OmegaConf has no public way up from a node.
        if isinstance(root, DictConfig):
            return unknown_key(str(cause.full_key), root, {})
    return str(error).strip() or str(cause).strip()


@contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except (HydraException, errors.OmegaConfBaseException, YAMLError, OSError) as error:
        raise UsageError(of_hydra(error)) from error
