"""Lets rows out at the pace that `pacing` decides, from readings taken here."""

import asyncio
import contextlib
import re
import time
from dataclasses import dataclass, field

import aiohttp

from pdserve.batch import codec, pacing
from pdserve.batch.server import BatchServer
from pdserve.engine import loads
from pdserve.host import http

_TICK = 0.1
_PATIENCE = aiohttp.ClientTimeout(total=5)
_REQUESTS = re.compile(
    rb"^(?:pdserve_gateway_arrivals_total"
    rb'|smg_http_requests_total\{method="POST",path="/(?!workers).*\}) (\S+)',
    re.M,
)


@dataclass
class Sharing:
    """What it takes to yield to other traffic. The fields may change while a job runs."""

    metrics_url: str
    probes_per_second: float  # the supervisor's, which are not users
    other_traffic: pacing.OtherTraffic = field(default_factory=pacing.OtherTraffic)


class Throttle:
    def __init__(
        self,
        server: BatchServer,
        session: aiohttp.ClientSession,
        fixed: int | None = None,
        sharing: Sharing | None = None,
    ) -> None:
        self.limit = fixed or (0 if sharing else pacing.FIRST)
        self.in_flight = 0
        self.sent = 0
        self._server = server
        self._session = session
        self._fixed = fixed
        self._sharing = sharing
        self._changed = asyncio.Event()
        self._climb = pacing.HillClimb()
        self._round = (time.monotonic(), 0)  # when it began, and the rows that have ended since
        self._calm = 0.0  # the time before which the limit must not rise
        self._rationed = False  # whether a row that ends takes its place away with it
        self._beats: tuple[float, ...] = ()

    async def enter(self) -> None:
        while self.in_flight >= self.limit:
            self._changed.clear()
            await self._changed.wait()
        self.in_flight += 1

    def leave(self) -> None:
        self.in_flight -= 1
        if self._rationed:
            self.limit = max(0, self.limit - 1)
        self._round = (self._round[0], self._round[1] + 1)
        self._changed.set()

    def open_wide(self) -> None:
        self._fixed = self.limit = pacing.MOST
        self._rationed = False
        self._changed.set()

    def refused(self) -> None:
        """The server has too much. Refusals come in bursts, and a burst counts once."""
        if not self._fixed and (now := time.monotonic()) > self._calm:
            self.limit = min(self.limit, self._climb.after_refusal(self.in_flight))
            self._calm, self._round = now + 1, (now, 0)

    async def adapt(self) -> None:
        while not self._fixed:
            shared = await self._shared(self._sharing) if self._sharing else False
            load = await self._load()
            if not self._fixed:
                self._rationed = shared and load is not None
                limit = self._decide(load, shared)
                self.limit = min(limit, self.limit) if time.monotonic() < self._calm else limit
                self._changed.set()
            await asyncio.sleep(_TICK)

    def _decide(self, load: pacing.ServerLoad | None, shared: bool) -> int:
        if load is None:
            return 1 if self._sharing else self._by_throughput()
        # During a long step a scheduler reports nothing, and its queue only seems to be empty.
        stale = len(set(load.beats) & set(self._beats)) == len(set(load.beats))
        self._beats = load.beats
        if self._sharing:
            limit = pacing.use_spare(self.limit, self.in_flight, load, shared=shared)
        else:
            limit = pacing.keep_full(self.limit, self.in_flight, load)
        return min(limit, max(self.limit, not shared)) if stale else limit

    def _by_throughput(self) -> int:
        now, (began, ended) = time.monotonic(), self._round
        if ended < 2 * self.limit or now - began < 2 * _TICK:
            return self.limit
        self._round = (now, 0)
        return self._climb.after_round(self.limit, ended / (now - began))

    async def _get(self, url: str) -> bytes:
        key = self._server.headers() if url.startswith(f"{self._server.url}/") else None
        async with self._session.get(url, headers=key, timeout=_PATIENCE) as reply:
            await http.check(reply)
            return await reply.read()

    async def _load(self) -> pacing.ServerLoad | None:
        """Of those workers that answer."""
        asked = (self._get(url + loads.PATH) for url in self._server.workers or ())
        replies = await asyncio.gather(*asked, return_exceptions=True)
        with contextlib.suppress(*http.FAILURES):
            bodies = (codec.decode(reply) for reply in replies if isinstance(reply, bytes))
            return pacing.ServerLoad.of([each for body in bodies for each in loads.parse(body)])
        return None

    async def _shared(self, sharing: Sharing) -> bool:
        with contextlib.suppress(*http.FAILURES):
            before, slack = self.sent, self.in_flight
            counted = sum(map(float, _REQUESTS.findall(await self._get(sharing.metrics_url))))
            sharing.other_traffic.note(
                time.monotonic(), counted, self.sent, slack + self.sent - before
            )
        return sharing.other_traffic.present(time.monotonic(), sharing.probes_per_second)
