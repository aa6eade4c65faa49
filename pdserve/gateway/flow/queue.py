"""The requests that wait: by priority, then by fair share of tokens, then in order of arrival."""

import math
from collections import OrderedDict
from collections.abc import Iterator

from pdserve.gateway.flow.ticket import ClientClass, Ticket

_FRESH = 0.1  # of its patience, a client can wait this much and still see its reply to the end
_PROVED = 1.5  # and one that has waited this much is not of those who leave
_FLOOD = 8  # requests of one class that wait


class _Line:
    def __init__(self, served: float) -> None:
        self.served = served  # tokens, over its share
        self.uncached = 0
        self.fresh: OrderedDict[Ticket, None] = OrderedDict()
        self.stale: OrderedDict[Ticket, None] = OrderedDict()  # their clients are about to leave

    def __len__(self) -> int:
        return len(self.fresh) + len(self.stale)

    def head(self, now: float, patience: float) -> Ticket:
        fresh, stale = self.fresh, self.stale
        while fresh and now - next(iter(fresh)).arrival > _FRESH * patience:
            stale[fresh.popitem(last=False)[0]] = None
        oldest = next(iter(stale), None)
        if oldest and (math.isinf(patience) or now - oldest.arrival > _PROVED * patience):
            return oldest
        return next(iter(fresh)) if fresh else next(reversed(stale))


class FairQueue:
    """Start-time fair queueing. A class that was idle has saved nothing up."""

    def __init__(self) -> None:
        self._lines: dict[ClientClass, _Line] = {}
        self._clocks: dict[int, float] = {}  # by priority
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Ticket]:
        for line in self._lines.values():
            yield from (*line.stale, *line.fresh)

    def add(self, ticket: Ticket) -> None:
        clock = self._clocks.get(ticket.client.priority, 0)
        line = self._lines.setdefault(ticket.client, _Line(clock))
        line.served = max(line.served, clock)
        line.fresh[ticket] = None
        line.uncached += ticket.uncached
        self._count += 1

    def head(self, now: float, patience: float = math.inf) -> Ticket:
        """Of a queue that is not empty. Clients leave after `patience` seconds."""
        waiting = (client for client, line in self._lines.items() if line)
        client = min(waiting, key=lambda each: (-each.priority, self._lines[each].served))
        return self._lines[client].head(now, patience)

    def take(self, ticket: Ticket) -> None:
        """Removes the head, and charges its class."""
        line = self._lines[ticket.client]
        self._clocks[ticket.client.priority] = line.served
        line.served += (ticket.uncached + ticket.output) / ticket.client.share
        self.discard(ticket)

    def discard(self, ticket: Ticket) -> None:
        line = self._lines.get(ticket.client)
        if line and (ticket in line.fresh or ticket in line.stale):
            del (line.fresh if ticket in line.fresh else line.stale)[ticket]
            line.uncached -= ticket.uncached
            self._count -= 1
            if not self._count:
                self._lines.clear()

    def floods(self, client: ClientClass) -> bool:
        return len(self._lines.get(client, ())) >= _FLOOD

    def ahead(self, ticket: Ticket) -> tuple[float, float]:
        """The requests, and their uncached tokens, that go before the last of its class."""
        ours, requests, tokens = ticket.client, -1.0, -float(ticket.uncached)
        for client, line in self._lines.items():
            if line and client.priority >= ours.priority:
                turns = self._lines[ours].uncached * client.share / ours.share
                whole = client.priority > ours.priority or turns >= line.uncached
                part = 1 if whole else turns / line.uncached
                requests, tokens = requests + part * len(line), tokens + part * line.uncached
        return requests, tokens
