"""/metrics and /admin/traffic. Pages are parsed on a thread, so the supervisor's loop goes on."""

import asyncio
import time

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from pdserve.admin.metrics import series, window
from pdserve.admin.metrics.scrape import scrape
from pdserve.status.traffic import Traffic
from pdserve.supervisor.loop import Loop

_FRESH = 1.0  # however many are looking, the workers are asked no more often


def router(loop: Loop) -> APIRouter:
    api = APIRouter(tags=["monitoring"])
    readings: list[window.Reading] = []
    looking, parsing = asyncio.Lock(), asyncio.Lock()
    fresh_until = 0.0

    @api.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> PlainTextResponse:
        """For Prometheus: the series of pdserve, every worker, the router and the gateway."""
        answers = await scrape(loop, fronts=True)
        host = loop.allocation.host
        lost = {gpu.id: gpu.id in host.setting.lost for gpu in host.cards}
        async with parsing:  # threads would only take turns, and crowd out the loop
            text = await asyncio.to_thread(series.page, loop.status(), answers, lost)
        return PlainTextResponse(text, media_type="text/plain; version=0.0.4")

    @api.get("/admin/traffic")
    async def traffic() -> Traffic:
        """Latency, throughput, queues and the bottleneck, between the calls of the last 15 s."""
        nonlocal fresh_until
        async with looking:
            if (began := time.monotonic()) >= fresh_until:
                answers = await scrape(loop, fronts=False)
                new = await asyncio.to_thread(window.read, began, answers)
                readings[:] = [*(r for r in readings if began - r.at <= window.SECONDS), new]
                fresh_until = time.monotonic() + _FRESH
        return window.traffic(
            readings, [model.model_name for model in loop.allocation.topology.models]
        )

    return api
