"""The `sparse_attention` section of a DeepSpeed config, which is Hjson, or of a model's config."""

import re
from typing import Any

import hjson

from orchestrator.masks.readers.content import decode, read
from orchestrator.util.errors import UsageError

MOST_BYTES = 2**22

_CLASS_KEY = "sparse_config_cls"
# What each class stands for, with those of its defaults that differ from the JSON config's.
_CLASSES: dict[str, dict[str, Any]] = {
    "DenseSparsityConfig": {"mode": "dense"},
    "FixedSparsityConfig": {"mode": "fixed"},
    "VariableSparsityConfig": {"mode": "variable"},
    "BigBirdSparsityConfig": {"mode": "bigbird", "num_random_blocks": 1},
    "BSLongformerSparsityConfig": {"mode": "bslongformer"},
    "LocalSlidingWindowSparsityConfig": {"mode": "local"},
}
# The default mode has no use for these, so a section that has one was written for another.
_NOT_OF_FIXED = (
    "num_heads",
    "num_random_blocks",
    "num_sliding_window_blocks",
    "local_window_blocks",
    "global_block_indices",
    "global_block_end_indices",
)
_MODES = ", ".join(defaults["mode"] for defaults in _CLASSES.values())


def read_section(path: str) -> dict[str, Any]:
    """A class that the config names is replaced by its mode and defaults."""
    try:
        config = hjson.loads(decode(read(path, MOST_BYTES)), object_pairs_hook=_without_repeats)
    # The parser runs off the end of an open comment, and overflows on 1e999.
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise UsageError(f"it is not JSON or Hjson, or is cut short: {error}") from error
    if isinstance(config, dict) and "sparse_attention" not in config and "mode" in config:
        config = {"sparse_attention": config}
    if not isinstance(config, dict) or not isinstance(config.get("sparse_attention"), dict):
        raise UsageError("it has no sparse_attention section")
    whole = config["sparse_attention"]
    section = {key: value for key, value in whole.items() if not _class_in(key, value)}
    names = {_class_in(*item) for item in (*config.items(), *whole.items())}
    classes = sorted(name for name in names if name)
    known = [name for name in classes if name in _CLASSES]
    if len(known) > 1:
        raise UsageError(f"it names both {' and '.join(known)}")
    if known:
        defaults = _CLASSES[known[0]]
        if section.get("mode", defaults["mode"]) != defaults["mode"]:
            raise UsageError(f"it names the class {known[0]}, but the mode {section['mode']}")
        return defaults | section
    hints = [*classes, *(key for key in _NOT_OF_FIXED if key in section)]
    if hints and "mode" not in section:
        raise UsageError(
            f"it has {hints[0]} and no mode, so it may not mean DeepSpeed's default, fixed: "
            f"set sparse_attention.mode to one of {_MODES}"
        )
    return section


def _class_in(key: str, value: object) -> str | None:
    """The name of the sparsity class that an entry gives, without its module."""
    if isinstance(value, str) and (key == _CLASS_KEY or value.endswith("SparsityConfig")):
        return re.split(r"[.:]", value)[-1]
    return None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise UsageError(f"it has the key {key} twice")
        found[key] = value
    return found
