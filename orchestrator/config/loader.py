"""Finds kernelsweep's config files, and composes a sweep's config without Hydra's command line."""

import os
from collections.abc import Sequence
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import setup_globals

from orchestrator.util.errors import UsageError

_PACKAGE = Path(__file__).parents[1]  # The command imports this before it may load NumPy.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def config_loader(further: Sequence[str]) -> ConfigLoader:
    """`further` are folders as for --config-dir.

    Hydra's public `initialize` and `compose` refuse to run inside a caller's Hydra app, and know
    no sweeps. So this uses the two private names beneath them.
    """
    setup_globals()
    search_path = create_config_search_path(str(CONF))
    for folder in map(os.path.abspath, further):
        if not os.path.isdir(folder):
            raise UsageError(f"--config-dir {folder} is not a folder")
        search_path.prepend("command-line", f"file://{folder}", anchor="schema")
    return ConfigLoaderImpl(search_path)
