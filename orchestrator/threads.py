"""Calls that may never return, such as those to a server that has gone."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
_NAME = "kernelsweep-aside"


def aside(work: Callable[[], T]) -> "Future[T]":
    """Run it in a thread of its own. Unlike an executor's, the process doesn't wait for that."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_NAME, daemon=True).start()
    return future


def any_left() -> bool:
    """Libraries' exit handlers might then wait for the same thing."""
    return any(thread.name == _NAME for thread in threading.enumerate())
