"""Decides which waiting job goes to which seat.

Builds overlap with each other and with timing on GPUs. Timing on a CPU takes its whole node, so
such a node works in waves: it builds while there is something to build, then times all that is
ready.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from orchestrator.cluster.nodes import Node
from orchestrator.cluster.placement import Toolset, choose_toolset, toolset
from orchestrator.cluster.sites import Demand, Seat, Site, Ticket, Wave
from orchestrator.cluster.workers import DEPTH


class Dispatcher:
    def __init__(
        self, start: Callable[[Seat, Demand, Ticket | None], None], wave: Callable[[Node], Wave]
    ) -> None:
        """`start` gives a seat a job, or without a ticket lets it claim its device."""
        self._start, self._wave = start, wave
        self.sites: dict[str, Site] = {}
        self.queues: dict[Demand, deque[Ticket]] = defaultdict(deque)
        self._toolsets: dict[Demand, Toolset] = {}
        self._seats: dict[Demand, list[Seat]] = {}

    def seats(self, demand: Demand) -> list[Seat]:
        if demand not in self._seats:
            self._seats[demand] = list(self._fitting(demand))
        return self._seats[demand]

    def changed(self) -> None:
        """A node has come or gone, or a seat has learnt or lost its GPU."""
        self._seats.clear()

    def dispatch(self) -> None:
        timings = [
            demand for demand, queue in self.queues.items() if queue and demand.tools is None
        ]
        for demand in timings:
            self._claim(demand)
            if demand.device.kind == "cpu":
                self._time_cpus(demand)
        for site in self.sites.values():
            if site.wave and not site.cpu.runs:
                awaited = (d for d in timings if self.queues[d] and site.cpu in self.seats(d))
                if not (site.cpu.claimed and any(self._next(site.cpu, d) for d in awaited)):
                    site.end_wave()
        for depth in range(DEPTH):
            for demand in timings:
                if demand.device.kind == "cuda":
                    self._time_gpus(demand, depth)
        for demand, queue in self.queues.items():
            for seat in self.seats(demand) if queue and demand.tools is not None else ():
                if seat.is_free and _is_open(seat):
                    self._seat(seat, demand)

    def claim_one(self, demand: Demand) -> bool:
        for seat in self.seats(demand):
            if not seat.owner and seat.is_free and _is_open(seat):
                self._start(seat, demand, None)
                return True
        return False

    def _claim(self, demand: Demand) -> None:
        """Devices are taken from Ray as jobs wait for them."""
        seats = self.seats(demand)
        coming = sum(bool(s.owner) and not s.stalled and not (s.claimed and s.runs) for s in seats)
        coming -= sum(bool(s.site.wave and s.site.wave.waited) for s in seats if s.role == "cpu")
        for _ in range(len(self.queues[demand]) - coming):
            if not self.claim_one(demand):
                return

    def _time_gpus(self, demand: Demand, depth: int) -> None:
        """A long line forms only while there are jobs enough for the other GPUs too."""
        seats, queue = self.seats(demand), self.queues[demand]
        for seat in seats:
            if depth > 1 and len(queue) <= 2 * (len(seats) - 1):
                return
            if seat.claimed and len(seat.runs) == depth and _is_open(seat):
                self._seat(seat, demand)

    def _time_cpus(self, demand: Demand) -> None:
        seats = [seat for seat in self.seats(demand) if seat.claimed and seat.is_free]
        asked = 0
        for seat in sorted(seats, key=lambda seat: not seat.site.wave):
            site = seat.site
            if not site.wave and len(self.queues[demand]) > asked and self._next(seat, demand):
                building = any(other.runs and not other.stalled for other in site.builders)
                site.wave = None if building else self._wave(site.node)
            if not site.wave:
                continue
            quiet = not any(other.runs and not other.stalled for other in site.gpus)
            if site.wave.granted and quiet:
                self._seat(seat, demand)
            else:
                asked += not site.wave.waited

    def _seat(self, seat: Seat, demand: Demand) -> None:
        if ticket := self._next(seat, demand):
            self.queues[demand].remove(ticket)
            seat.topic = ticket.topic
            self._start(seat, demand, ticket)

    def _next(self, seat: Seat, demand: Demand) -> Ticket | None:
        """By arrival, but a device keeps to its topic."""
        first = None
        for ticket in self.queues[demand]:
            if seat.site.node.id not in ticket.avoids:
                if ticket.topic == seat.topic:
                    return ticket
                first = first or ticket
        return first

    def _fitting(self, demand: Demand) -> Iterator[Seat]:
        sites, (device, tools) = self.sites.values(), demand
        if tools is None:
            for site in sites:
                yield from site.devices(device)
            return
        found = {site: toolset(site.node, tools) for site in sites if site.builders}
        if self._toolsets.get(demand) not in found.values():  # It stays while any node has it.
            self._toolsets[demand] = choose_toolset(device, tools, (site.node for site in sites))
        # The nodes that don't time this device come first, which leaves the others more calm.
        for site in sorted(found, key=lambda site: site.node.count(device)):
            if found[site] == self._toolsets[demand]:
                yield from site.builders


def _is_open(seat: Seat) -> bool:
    return not seat.rest and (not seat.site.wave or seat.site.is_denied)
