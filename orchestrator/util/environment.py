"""This process's variables, for a child, while other threads may be changing them.

Every child gets such a copy as its `env`. Without one, `exec` reads the C library's own list after
Python has released the GIL, and fails with "Bad address" if a new variable has moved that list.
"""

import os


def copy_of_environment() -> dict[str, str]:
    """`os.environ.copy()` raises KeyError for a variable that is removed meanwhile."""
    return {name: value for name in os.environ if (value := os.environ.get(name)) is not None}
