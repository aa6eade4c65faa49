"""Counts the requests that were cut or refused while a command ran."""

import asyncio
import contextlib
from dataclasses import dataclass, replace
from typing import NoReturn

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from pdserve.control.state import Observed
from pdserve.host import http
from pdserve.status import gateway as wire
from pdserve.status.schema import Harm
from pdserve.supervisor.current import Current
from pdserve.supervisor.gateway.link import GatewayLink

_PATIENCE = 2.0
_UNCOUNTED = "only the gateway could count them"


@dataclass(frozen=True)
class HarmTotals:
    """Since the process that clients connect to began."""

    serial: int  # of that process
    overdue: int
    known: bool = False
    cut: int = 0
    refused: int = 0
    open: int = 0


class HarmMeter:
    def __init__(
        self,
        observed: Observed,
        current: Current,
        gateway: GatewayLink | None,
        session: aiohttp.ClientSession,
    ) -> None:
        self._observed, self._current = observed, current
        self._gateway, self._session = gateway, session
        self._first: HarmTotals | None = None  # these two are of the stop
        self._last: HarmTotals | None = None

    async def read(self) -> HarmTotals:
        front = self._observed.front
        totals = HarmTotals(front.serial, self._observed.overdue)
        with contextlib.suppress(ConnectionError, *http.FAILURES):
            async with asyncio.timeout(_PATIENCE):
                if self._gateway:
                    answer = await self._gateway.ask(wire.Query(about="metrics"))
                    return _of_gateway(replace(totals, open=answer.open), answer.metrics)
                async with self._session.get(self._current.allocation.metrics_url) as reply:
                    return _of_router(totals, await reply.text())
        return totals

    async def since(self, before: HarmTotals) -> Harm:
        return between(before, await self.read(), gateway=bool(self._gateway))

    async def note_stop(self) -> None:
        """A gateway that has been killed cannot be asked, so it is asked before."""
        if (totals := await self.read()).known:
            self._first, self._last = self._first or totals, totals

    async def watch_stop(self) -> NoReturn:
        while True:
            await self.note_stop()
            await asyncio.sleep(0.05)

    def of_stop(self) -> Harm | None:
        front = self._observed.front
        if not (self._observed.served and self._observed.finished):
            return None
        if not (self._gateway and self._first and self._last):
            note = f"any requests that were still open were cut; {_UNCOUNTED}"
            return Harm(cut=None, notes=[note]) if front.killed else Harm()
        cut = self._last.cut - self._first.cut + self._last.open * front.killed
        return Harm(cut=cut, refused=self._last.refused - self._first.refused)


def between(before: HarmTotals, after: HarmTotals, *, gateway: bool) -> Harm:
    if exchanged := after.serial != before.serial:
        before = replace(before, known=True, cut=0, refused=0)
    known = before.known and after.known
    cut, refused = (
        (after.cut - before.cut, after.refused - before.refused) if known else (None,) * 2
    )
    if gateway:
        return Harm(cut=cut, refused=refused)
    notes = []
    if late := after.overdue - before.overdue:
        who = "a process was" if late == 1 else f"{late} processes were"
        notes.append(f"{who} killed at the drain deadline, with any open requests: {_UNCOUNTED}")
    if exchanged:
        notes.append(f"connections were refused while the router was exchanged: {_UNCOUNTED}")
    return Harm(cut=None if late else cut, refused=None if exchanged else refused, notes=notes)


def _of_gateway(totals: HarmTotals, metrics: str) -> HarmTotals:
    found = _samples(metrics, "pdserve_gateway_requests_total")
    return _with(totals, [(of["status"], n) for of, n in found if of["outcome"] == "failed"])


def _of_router(totals: HarmTotals, metrics: str) -> HarmTotals:
    found = (
        (of.get("status_code", ""), n) for of, n in _samples(metrics, "smg_http_responses_total")
    )
    return _with(totals, [(status, n) for status, n in found if status.startswith("5")])


def _with(totals: HarmTotals, failures: list[tuple[str, int]]) -> HarmTotals:
    refused = sum(count for status, count in failures if status == "503")
    cut = sum(count for _, count in failures) - refused
    return replace(totals, known=True, cut=cut, refused=refused)


def _samples(metrics: str, name: str) -> list[tuple[dict[str, str], int]]:
    lines = "\n".join(line for line in metrics.splitlines() if line.startswith(name))
    families = text_string_to_metric_families(lines)
    return [(each.labels, int(each.value)) for family in families for each in family.samples]
