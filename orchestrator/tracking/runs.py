"""A sweep is a parent run and a point is a child run. The same sweep continues its parent."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from mlflow.entities import Run

from orchestrator.keys import digest
from orchestrator.tracking import letters
from orchestrator.tracking.client import Client
from orchestrator.tracking.letters import Letter
from orchestrator.tracking.outbox import Journal

# By point: its mark, and the id of the verdict that the cache has for it.
Expected = Mapping[int, tuple[str, str | None]]


class _Child(NamedTuple):
    id: str
    status: str
    mark: str | None
    verdict: str | None


class SweepRun:
    def __init__(self, client: Client, journal: Journal) -> None:
        """It only looks for the parent. After any error, make a new one of these."""
        self._client, self._journal = client, journal
        self._children: dict[int, _Child] = {}
        self.id = ""
        self._changed = False  # Whether the parent's table and plots are out of date.
        self._edited = False  # Whether a user has written its description.
        self.own = next(client.find(letters.ATTEMPT, journal.id), None)
        self.earlier = None if self.own else self._earlier()

    def attach(self, expected: Expected) -> None:
        """`expected` must be whole where there is an earlier parent."""
        parent = self.own or self.earlier
        strays = self._list(parent) if parent else []
        if not (parent and (self.own or self._agrees(expected))):
            opening = self._journal.opening
            tags = opening.tags | {letters.ATTEMPT: self._journal.id}
            self.id = self._client.add(dataclasses.replace(opening, tags=tags))
            self._children, self._changed = {}, True
            return
        self.id, tags = parent.info.run_id, parent.data.tags
        described = tags.get(letters.DESCRIPTION)
        self._edited = bool(described) and digest(described) != tags.get(letters.DESCRIBED)
        if self.own:  # Its creation may have been cut short.
            self._client.amend(self.id, dataclasses.replace(self._journal.opening, tags={}))
            self._changed = True
        elif parent.info.status == "KILLED" or strays:
            self._reopen()
        for stray in strays:
            self._client.delete(stray.id, stray.status == "RUNNING")

    def holding(self, point: int, mark: str, verdict: str | None) -> str | None:
        """The child that has this result already."""
        child = self._children.get(point)
        return (
            child.id
            if child and verdict and (child.mark, child.verdict) == (mark, verdict)
            else None
        )

    def deliver(self, letter: Letter) -> str:
        """The id of the point's run, which is safe after `flush`."""
        point, mark, verdict = _about(letter)
        if run_id := self.holding(point, mark, verdict):
            return run_id
        self._reopen()
        if old := self._children.pop(point, None):
            self._client.delete(old.id, running=False)
        tags = letter.tags | {letters.PARENT: self.id}
        return self._client.add(dataclasses.replace(letter, tags=tags))

    def flush(self) -> None:
        self._client.flush()

    def drop_strays(self) -> None:
        for run in list(self._client.find(letters.PARENT, self.id)):
            if run.info.status == "RUNNING":
                self._client.delete(run.info.run_id, running=True)

    def close(self, closing: Callable[[], Letter] | None) -> None:
        """Without a letter, the sweep was cut short."""
        if self._changed:
            letter = closing() if closing else Letter("", "KILLED")
            tags = dict(letter.tags)
            if (text := tags.pop(letters.DESCRIPTION, None)) and not self._edited:
                tags |= {letters.DESCRIPTION: text, letters.DESCRIBED: digest(text)}
            self._client.amend(self.id, dataclasses.replace(letter, tags=tags))
        elif closing:
            self._client.tag(self.id, letters.REPEATED, str(int(time.time() * 1e3)))

    def _reopen(self) -> None:
        if not self._changed:
            tags = {letters.ATTEMPT: self._journal.id}
            self._client.amend(self.id, Letter("", "RUNNING", tags=tags))
            self._changed = True

    def _earlier(self) -> Run | None:
        """One that is still running is another workdir's, since our dead ones have been closed."""
        tags = self._journal.opening.tags
        runs = self._client.find(letters.SWEEP, tags[letters.SWEEP])
        newest = next((run for run in runs if run.info.status != "RUNNING"), None)
        refresh = tags.get(letters.REFRESH)
        return (
            newest if newest and refresh in (None, newest.data.tags.get(letters.REFRESH)) else None
        )

    def _list(self, parent: Run) -> list[_Child]:
        """Returns those that are half written, or that a newer one has replaced."""
        strays = []
        for run in self._client.find(letters.PARENT, parent.info.run_id):
            tags = run.data.tags
            if letters.POINT in tags:
                marks = tags.get(letters.KEY), tags.get(letters.VERDICT)
                child, point = _Child(run.info.run_id, run.info.status, *marks), tags[letters.POINT]
                if child.status not in ("FINISHED", "FAILED") or int(point) in self._children:
                    strays.append(child)
                else:
                    self._children[int(point)] = child
        return strays

    def _agrees(self, expected: Expected) -> bool:
        """If the cache was cleared, or refreshed by another sweep, the parent's figures are no
        longer this sweep's. They stay as they are, and the new ones get a new parent."""
        for point in self._children.keys() & expected.keys():
            child, (mark, verdict) = self._children[point], expected[point]
            measured = child.status == "FINISHED" and child.verdict
            if child.mark != mark or (measured and child.verdict != verdict):
                return False
        return True


def finish_leftover(client: Client, journal: Journal, deliver: Callable[..., object]) -> None:
    """Does for an earlier command what it couldn't. `deliver` takes the run and a letter."""
    run, points = SweepRun(client, journal), journal.points()
    closing = journal.letter(None)
    if points or (run.own and run.own.info.status == "RUNNING"):
        about = (_about(letter) for point in points if (letter := journal.letter(point)))
        run.attach({point: (mark, verdict) for point, mark, verdict in about})
        for point in points:
            if letter := journal.letter(point):
                deliver(run, letter)
                run.flush()
            journal.drop(point)
        run.close((lambda: closing) if closing else None)
    journal.end()


def _about(letter: Letter) -> tuple[int, str, str | None]:
    tags = letter.tags
    return int(tags[letters.POINT]), tags[letters.KEY], tags.get(letters.VERDICT)
