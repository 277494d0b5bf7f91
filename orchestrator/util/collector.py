"""Keeps Python's garbage collector away from the large libraries."""

import atexit
import gc
import sys


def freeze_objects() -> None:
    """From now on no collection goes through what exists, which is mostly modules."""
    gc.freeze()  # noqa: TID251
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def _at_exit() -> None:
    """The last collection would take a second, but without it Triton reports leaks on stderr."""
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()  # noqa: TID251
