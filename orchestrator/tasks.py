"""Tasks that nobody awaits, and whose errors must still end the sweep."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class Tasks:
    def __init__(self) -> None:
        self.broken: asyncio.Future[None] = asyncio.Future()  # Gets the first error.
        self._running: set[asyncio.Task[None]] = set()  # The loop holds them only weakly.

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self.broken.done():
            self.broken.set_exception(error)
