"""Calls that may never return, such as those to a server that has gone, and event loops."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
_NAME = "kernelsweep-thread"


def in_thread(work: Callable[[], T]) -> "Future[T]":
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


def run_to_end(work: Coroutine[Any, Any, None]) -> None:
    """As `asyncio.run`, but also under a loop of the caller's, as in a notebook."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)  # The caller's stays current.

    def run() -> None:
        with runner:
            runner.run(work)

    if not _has_loop():
        return run()
    loop, done = runner.get_loop(), in_thread(run)
    try:
        done.result()
    finally:
        if not done.done():  # The caller was interrupted.
            loop.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks(loop)])
            wait([done])


def _has_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def any_left() -> bool:
    """Libraries' exit handlers might then wait for the same thing."""
    return any(thread.name == _NAME for thread in threading.enumerate())
